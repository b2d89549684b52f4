"""The exceptions that stand for a user's mistake."""

import difflib
from collections.abc import Iterable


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
