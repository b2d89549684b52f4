"""Turns "a folder or a Hub name" into a local folder."""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from isoflop.errors import UserError
from isoflop.files import is_remote, local_copy

HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
# Folders that isoflop wrote cannot be mistaken for a Hub repository, so `runs/mlm` needs no "./".
OWN_FILES = ("provenance.json", "manifest.json")


def locate(source: str | Path, patterns: Sequence[str]) -> Path:
    """The local folder `source`, or a snapshot of the files that match `patterns` in the Hub repository `org/name`.

    A `Path` is never a Hub name, and a string that names both a local folder and a Hub repository is refused.
    A folder on gs:// is copied.
    """
    if is_remote(source):
        return local_copy(source)
    path = Path(source).expanduser()
    may_be_on_hub = isinstance(source, str) and HUB_NAME.fullmatch(source) is not None
    if path.is_dir():
        if may_be_on_hub and not any((path / name).exists() for name in OWN_FILES) and _is_on_hub(str(source)):
            raise UserError(
                f"'{source}' is both a folder here and a Hub name. "
                f"Write ./{source} for the folder, or run from another folder for the Hub's."
            )
        return path
    if path.exists():
        raise UserError(f"{source} is a file. Give the folder that holds it.")
    if not may_be_on_hub:
        raise UserError(f"{source} does not exist. Give a folder, or a Hub name in the form org/name.")
    return _download(str(source), patterns)


def _is_on_hub(name: str) -> bool:
    import huggingface_hub

    if isinstance(huggingface_hub.try_to_load_from_cache(name, "config.json"), str):
        return True
    try:
        huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url(name, "config.json"), timeout=3)
    except Exception:  # no such repository, or no network: a local folder must work either way
        return False
    return True


def _download(name: str, patterns: Sequence[str]) -> Path:
    import huggingface_hub
    from huggingface_hub.utils import tqdm

    class Silent(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"disable": True})

    fetch = partial(huggingface_hub.snapshot_download, name, allow_patterns=list(patterns))
    bars = None
    with suppress(OSError, ValueError):  # raised unless the files are cached, when there is no progress to show
        fetch(local_files_only=True)
        bars = Silent
    try:
        return Path(fetch(tqdm_class=bars))
    except huggingface_hub.errors.GatedRepoError as error:
        raise UserError(f"'{name}' is gated. Accept its terms on the Hub, then run `hf auth login`.") from error
    except (OSError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise UserError(
            f"'{name}' is not a folder here, and could not be fetched from the Hub. "
            f"Check the name, the network and, for a private model, `hf auth login`. ({reason})"
        ) from error
