"""Finds and fetches the Parquet files of a data set on the Hugging Face Hub."""

import functools
import logging
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from isoflop.data.caching import remembered
from isoflop.data.locations import HUB_NAME
from isoflop.errors import UserError

logger = logging.getLogger(__name__)

ADDRESS = re.compile(rf"hf:/+datasets/({HUB_NAME.pattern})(?:@(refs/(?:convert|pr)/[^/]+|[^/]+))?(?:/(.*?))?/*")
FILE_SUFFIX = re.compile(r"\.(txt|text|jsonl?|ndjson|parquet|pq|gz|csv|tsv)$", re.IGNORECASE)
HELD_OUT = {"validation", "valid", "val", "dev", "test", "testing", "eval", "evaluation"}
CHOICES_SHOWN = 20


@dataclass(frozen=True)
class HubCorpus:
    repository: str
    revision: str
    pattern: str  # a folder, a file or a glob; "" for the whole repository

    def __str__(self) -> str:
        revision = "" if self.revision == "main" else f"@{self.revision}"
        return f"hf://datasets/{self.repository}{revision}/{self.pattern}".rstrip("/")

    def pinned(self) -> "HubCorpus":
        """At the commit that its revision names now."""
        if re.fullmatch("[0-9a-f]{40}", self.revision):
            return self
        return replace(self, revision=_commit(self.repository, self.revision))

    def files(self) -> list[Path]:
        """The training files, in the Hub's local cache. A commit that has been fetched before needs no network."""
        import huggingface_hub
        from huggingface_hub import constants

        commit = self.pinned().revision
        folder = re.sub(r"/?[^/]*[*?[].*", "", self.pattern) if self._is_glob else self.pattern
        folder = folder.rpartition("/")[0] if FILE_SUFFIX.search(folder) else folder
        sizes = remembered([self.repository, commit, folder], lambda: _listing(self.repository, commit, folder))
        names = self._chosen(sorted(sizes))
        cached = functools.partial(huggingface_hub.try_to_load_from_cache, revision=commit, repo_type="dataset")
        if needed := sum(sizes[name] for name in names if not cached(self.repository, name)):
            cache = Path(constants.HF_HUB_CACHE)
            cache.mkdir(parents=True, exist_ok=True)
            if needed > (free := shutil.disk_usage(cache).free):
                raise UserError(
                    f"{self} needs {needed / 1e9:,.1f} GB, and {cache} has {free / 1e9:,.1f} GB free. "
                    "Name fewer files with a glob, or set HF_HUB_CACHE to a larger disk."
                )
            logger.info(f"Fetching {len(names):,} of {len(sizes):,} files, {needed / 1e6:,.1f} MB, from {self}")
        fetch = functools.partial(huggingface_hub.HfApi().hf_hub_download, revision=commit, repo_type="dataset")
        with _reaching(self.repository):
            return [Path(str(fetch(self.repository, name))) for name in names]

    @property
    def _is_glob(self) -> bool:
        return bool(re.search(r"[*?[]", self.pattern))

    def _chosen(self, names: list[str]) -> list[str]:
        patterns = (self.pattern, f"{self.pattern}/*") if self.pattern else ("*",)
        parquet = [name for name in names if name.endswith(".parquet")]
        named = [name for name in parquet if any(fnmatchcase(name, pattern) for pattern in patterns)]
        if not named:
            raise UserError(
                f"{self} has no Parquet files. Check the folder or glob. For a data set in another format, try the "
                f"Hub's conversion, hf://datasets/{self.repository}@refs/convert/parquet, or download it yourself."
            )
        if _words(self.pattern) & HELD_OUT:  # asked for by name
            return named
        usable = [name for name in named if "train" in _words(name) or not _words(name) & HELD_OUT]
        if not usable:
            raise UserError(f"{self} has no training split. To train on another, name its files, such as {named[0]}.")
        configurations = sorted(set(map(_configuration, usable)))
        if len(configurations) > 1 and not self._is_glob:
            shown = ", ".join(configurations[:CHOICES_SHOWN]) + ", ..." * (len(configurations) > CHOICES_SHOWN)
            raise UserError(
                f"{self} has {len(configurations):,} configurations: {shown}. "
                f"Choose one, as in {replace(self, pattern=configurations[-1])}, or several with a glob."
            )
        # Where a configuration has a training split, its other files are other splits, whatever their names.
        labelled = {_configuration(name) for name in usable if "train" in _words(name)}
        return [name for name in usable if "train" in _words(name) or _configuration(name) not in labelled]


def hub_corpus(source: str | Path) -> HubCorpus | None:
    """What `source` names on the Hub, if anything. Plain `org/name` does only where it cannot be a local path."""
    if str(source).startswith("hf:/"):
        if not (match := ADDRESS.fullmatch(str(source))):
            raise UserError(f"{source} is not a data set's address. Write hf://datasets/org/name[/folder or glob].")
        return HubCorpus(match[1], match[2] or "main", match[3] or "")
    is_name = isinstance(source, str) and HUB_NAME.fullmatch(source) and not FILE_SUFFIX.search(source)
    return HubCorpus(str(source), "main", "") if is_name and not Path(source).parent.exists() else None


def _words(name: str) -> set[str]:
    return set(re.findall("[a-z]+", name.lower()))


def _configuration(name: str) -> str:
    """The file's folder, less a last part that only names a split."""
    folder = PurePosixPath(name).parent
    return str(folder.parent if folder.name in {"train", "partial-train", "unsupervised"} else folder)


@functools.cache
def _commit(repository: str, revision: str) -> str:
    import huggingface_hub

    with _reaching(repository):
        return str(huggingface_hub.HfApi().dataset_info(repository, revision=revision, expand=["sha"]).sha)


def _listing(repository: str, commit: str, folder: str) -> dict[str, int]:
    """The size of each file in the folder."""
    from huggingface_hub.hf_api import HfApi, RepoFile

    with _reaching(repository):
        entries = HfApi().list_repo_tree(
            repository, folder or None, recursive=True, revision=commit, repo_type="dataset"
        )
        return {entry.path: entry.size for entry in entries if isinstance(entry, RepoFile)}


@contextmanager
def _reaching(repository: str) -> Iterator[None]:
    from huggingface_hub.errors import GatedRepoError, RemoteEntryNotFoundError

    try:
        yield
    except GatedRepoError as error:
        raise UserError(f"'{repository}' is gated. Accept its terms on the Hub, then run `hf auth login`.") from error
    except RemoteEntryNotFoundError as error:
        raise UserError(f"The data set '{repository}' has no such folder. Leave it out to see its choices.") from error
    except Exception as error:  # the types depend on the HTTP client that this version of the library uses
        reason = str(error).strip().partition("\n")[0]
        raise UserError(
            f"The corpus {repository} does not exist here, and could not be fetched from the Hub. "
            f"Check the name, the network and, for a private data set, `hf auth login`. ({reason})"
        ) from error
