"""The text of a task's file, gzip'd or not, as Windows and spreadsheets may have saved it."""

import gzip
import json
import logging
import re
import zlib
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from isoflop.errors import UserError

WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
# What Windows-1252 would garble: other scripts, UTF-8 or UTF-16 with a damaged byte, and Mac, Polish or Turkish
# letters. Libraries that detect encodings misread short Western files and damaged UTF-8, where this refuses to guess.
NOT_WESTERN = re.compile(
    rb"[\xc0-\xff]{4}|[\x80-\xff]{6}|[\xc2\xc3][\x80-\xbf]|[\xe2\xef\xf0][\x80-\xbf]{2}|[\0\x81\x8d\x8f\x90\x9d]"
    rb"|[a-z][\x87-\x8a\x8c\x8e\x9f\xfd\xfe]|[a-z][\xb1\xb3\xb6\xb9\xbc\xbf][a-z]"
)

logger = logging.getLogger(__name__)


def plain_name(path: Path) -> str:
    """A file's name as the readers match it: in lower case and without `.gz`."""
    return path.name.lower().removesuffix(".gz")


def suffix(path: Path) -> str:
    return Path(plain_name(path)).suffix


def read_text(path: Path, encoding: str | None = None) -> str:
    """Every line ends in a line feed, the last one too."""
    try:
        data = gzip.decompress(path.read_bytes()) if path.suffix.lower() == ".gz" else path.read_bytes()
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}.") from error
    if data.startswith(WORKBOOKS):
        raise UserError(f"{path} is a workbook or an archive. Save the sheet as CSV, or unpack the archive.")
    text = _decode(path, data, encoding).lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    return text if text.endswith("\n") else text + "\n"


def each_line(text: str) -> Iterator[str]:
    """Unlike `str.splitlines`, this takes form feeds and U+2028 for text."""
    return (match[0] for match in re.finditer(".*\n", text))


@cache
def _warn_once(message: str) -> None:
    logger.warning(message)  # a file is read to tell its format, and again for its rows


def _decode(path: Path, data: bytes, encoding: str | None) -> str:
    try:
        return data.decode(encoding or json.detect_encoding(data))
    except LookupError as error:
        raise UserError(f"Unknown encoding '{encoding}'. Give a name such as utf-8, cp1252 or shift_jis.") from error
    except UnicodeDecodeError as error:
        place = f"{path}, line {len(data[: error.start + 1].splitlines())}"
        if encoding or NOT_WESTERN.search(data):
            raise UserError(
                f"{place}: not {encoding or 'UTF-8'} text. Save the file as UTF-8, "
                "or name its encoding, such as --encoding cp1251."
            ) from error
        sample = data[max(error.start - 15, 0) : error.start + 15].decode("cp1252")
        _warn_once(f"{place}: not UTF-8, so read as Windows-1252: {sample!r}. If that is wrong, give --encoding.")
        return data.decode("cp1252")
