"""Takes local paths, addresses, and the names of this user and this host out of what is published."""

import getpass
import os
import platform
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

# A path may hold spaces. It ends with its string or its line, or where a list of settings or of corpora goes on.
_INSIDE = r"""(?!,\s|\s\+\s|\s/)(?:\{[^{}\n]*\}|(?<=\w)'(?=\w)|[^/\n"'`\\])"""
PLACE = re.compile(
    rf"""(?P<public>hf:/[^\s"']*|https://(?:arxiv|doi|aclanthology)\.org/[^\s"']*)
    | (?: (?<![\w./}})\]*+<]) (?:[\w.@+-]+:/{{0,2}}|~[\w.-]*|\.\.?)? / (?=[\w.~{{])  # a path, also on a host, or a URL
        | (?<![\w./@+-]) [\w.+-]+@[a-z][\w.-]*:?  # an e-mail address or a git remote
        | (?=/home/|/Users/)
      ) (?:(?:{_INSIDE})*+/)*+ (?:(?![)]|:[\d.]){_INSIDE})*+
    | (?<![\w.-]) (?:\d{{1,3}}(?:\.\d{{1,3}}){{3}}(?::\d+)?|[a-z][\w.-]*:\d{{4,5}}) (?!\w)  # an address or a port""",
    re.VERBOSE,
)
COMMENT_OR_STRING = re.compile(r"""#.*|("{3}|'{3})(?:\\.|[\s\S])*?\1|(["'])(?:\\.|.)*?\2""")


class Scrubber:
    """A place becomes `.../path`. Different places get different names, or a report would take them for one."""

    def __init__(self, last_names: bool = False) -> None:
        self._last_names = last_names  # keeps a path's last part, which tells a sweep's corpora apart in the tables
        self._labels: dict[str, str] = {}
        self._names = _names(_user_names(), platform.node())

    def text(self, text: str) -> str:
        return self._anonymous(PLACE.sub(self._label, text))

    def code(self, code: str) -> str:
        """Outside strings and comments, `/` and `@` are operators."""
        return self._anonymous(COMMENT_OR_STRING.sub(lambda found: PLACE.sub(self._label, found[0]), code))

    def _anonymous(self, text: str) -> str:
        for pattern, instead in self._names:
            text = pattern.sub(instead, text)
        return text

    def _label(self, found: re.Match) -> str:
        if found["public"]:
            return found[0]
        if found[0] not in self._labels:
            parent, last = f"/{found[0]}".rstrip("/").split("/")[-2:]
            is_named = self._last_names and parent not in ("", "home", "Users")
            label = base = f".../{self._anonymous(last) if is_named else 'path'}"
            while label in self._labels.values():
                label = f"{base}-{int(label.removeprefix(base)[1:] or 1) + 1}"
            self._labels[found[0]] = label
        return self._labels[found[0]]


def each_string(change: Callable[[str], str], value: Any) -> Any:
    """Changes the keys too."""
    if isinstance(value, dict):
        return {change(key): each_string(change, inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [each_string(change, inner) for inner in value]
    return change(value) if isinstance(value, str) else value


def _user_names() -> frozenset[str]:
    names = {Path(os.environ.get("HOME", "")).name}
    with suppress(KeyError, OSError):  # a container's user may have no name
        names.add(getpass.getuser())
    return frozenset(names)


@cache
def _names(users: frozenset[str], host: str) -> list[tuple[re.Pattern, str]]:
    """A word of isoflop's own, such as root or cpu, names nobody, and the records need it as it is."""
    files = Path(__file__).parents[1].glob("*/**/*.py")  # `*` follows the links to models/ and objectives/
    own = {word for file in files for word in re.findall(rb"[a-z0-9]+", file.read_bytes().lower())}
    named = [(host, "", "host"), (host.partition(".")[0], r"(?:(?:\.[\w-]+){2,})?", "host")]
    named += [(user, "", "user") for user in sorted(users, reverse=True)]
    return [
        (re.compile(rf"(?<![^\W_]){re.escape(name)}(?![^\W_]){domain}", re.IGNORECASE), instead)
        for name, domain, instead in named
        if re.search(r"[^\W\d]", name) and name.lower().encode() not in own
    ]
