"""The exceptions that stand for a user's mistake."""

import difflib
import errno
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class UserError(Exception):
    """A mistake the user can mend. The message names the cause and the cure; the CLI shows it without a traceback."""


class Busy(UserError):
    """Another live process is working on the run."""


def unknown(kind: str, name: str, known: Iterable[str]) -> UserError:
    """The error for a name that does not exist, with the nearest one that does, or else all of them."""
    choices = sorted(known)
    nearest = [choice for choice in choices if choice.endswith(f".{name}")] or difflib.get_close_matches(
        name, choices, n=1
    )
    cure = f"Did you mean '{nearest[0]}'?" if nearest else f"Choose from: {', '.join(choices)}."
    return UserError(f"Unknown {kind} '{name}'. {cure}")


@contextmanager
def explaining_a_full_disk(place: object) -> Iterator[None]:
    """Native libraries report a full disk in exceptions of their own, which have only the system's words in common."""
    try:
        yield
    except Exception as error:
        if reason := lack_of_space(error):
            cure = "Free some space, and run the same command to go on from the last checkpoint."
            raise UserError(f"The disk is full: writing to {place} failed ({reason.lower()}). {cure}") from None
        raise


def lack_of_space(error: BaseException | None) -> str | None:
    reasons = map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG))
    if error is None:
        return None
    return next((reason for reason in reasons if reason in str(error)), None) or lack_of_space(error.__cause__)
