"""The token store: a corpus tokenised once, memory-mapped, with its document and sentence boundaries."""

import copy
import hashlib
import logging
import time
from array import array
from collections.abc import Iterable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from isoflop.data.caching import download, make_once
from isoflop.data.documents import Paths, corpus_hash, path_of, read_documents, require_unchanged
from isoflop.data.encoding import DOCUMENT_END, SENTENCE_START, encode_documents
from isoflop.data.tokenizer import SUBFOLDER, Tokenizer, load_tokenizer
from isoflop.errors import UserError, unknown
from isoflop.files import digest, file_digest, is_remote, read_json, require_unused, user_cache, write_json

logger = logging.getLogger(__name__)

MANIFEST = "manifest.json"
SPLITS = ("train", "validation")
ARRAYS = ("tokens", "sentences", "documents")
OFFSET_TYPE = "<i8"
SAMPLE_RUNS, SAMPLE_RUN = 1024, 2048  # of tokens, for their frequencies
SECONDS_BETWEEN_REPORTS = 10


@dataclass(frozen=True, eq=False)
class Split:
    """One split's arrays. Both lists of starts end with the total, so item i spans starts[i] to starts[i + 1]."""

    tokens: np.ndarray  # [tokens]: the documents, each followed by the end token
    sentences: np.ndarray  # [sentences + 1]: where each sentence starts in `tokens`
    documents: np.ndarray  # [documents + 1]: where each document starts in `sentences`


class TokenStore:
    """Get one from `prepare` or `open_store`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest = read_json(folder / MANIFEST)
        self.hash: str = self.manifest.pop("hash", "")
        if self.hash != digest(self.manifest):
            raise _damaged(self.folder, f"{MANIFEST} was changed")
        self._splits = {split: Split(*(self._map(split, name) for name in ARRAYS)) for split in SPLITS}

    @cached_property
    def tokenizer(self) -> Tokenizer:
        tokenizer = load_tokenizer(self.folder / SUBFOLDER)
        if tokenizer.hash != self.manifest["inputs"]["tokenizer"]:
            raise _damaged(self.folder, "its tokenizer was changed")
        return tokenizer

    def split(self, split: str) -> Split:
        if split not in SPLITS:
            raise unknown("split", split, SPLITS)
        return self._splits[split]

    def parts(self, split: str) -> list[tuple["TokenStore", float]]:
        """The stores that the split's examples come from, and their shares. Only a mixture has several."""
        return [(self, 1.0)]

    def with_validation(self, validation: Split) -> "TokenStore":
        changed = copy.copy(self)
        changed._splits = self._splits | {"validation": validation}
        return changed

    def tokens(self, split: str) -> int:
        """How many tokens the split has, with each document's end token."""
        return len(self.split(split).tokens)

    def unigram_entropy(self) -> float:
        """In nats: the loss of a model that knows only how common each training token is."""
        shares = self.token_shares[self.token_shares > 0]
        return float(-(shares * np.log(shares)).sum())

    @cached_property
    def token_shares(self) -> np.ndarray:
        """[vocabulary]: each id's share of the training tokens, from evenly spaced runs of them."""
        tokens = self.split("train").tokens
        stride = max(len(tokens) // SAMPLE_RUNS, SAMPLE_RUN)
        sample = np.concatenate([tokens[start : start + SAMPLE_RUN] for start in range(0, len(tokens), stride)])
        return np.bincount(sample, minlength=self.tokenizer.size) / len(sample)

    def require_tokenizer(self, tokenizer: Tokenizer) -> None:
        if not tokenizer.stems_from(self.tokenizer):
            raise UserError(
                f"The token store {self.folder} was made with another tokenizer. "
                f"Use the one in {self.folder / SUBFOLDER}, or prepare the corpus again in another folder."
            )

    def _map(self, split: str, name: str) -> np.ndarray:
        path = _array_path(self.folder, split, name)
        entry = self.manifest["files"][path.name]
        dtype = np.dtype(entry["type"])
        if not path.is_file() or path.stat().st_size != entry["count"] * dtype.itemsize:
            raise _damaged(self.folder, f"{path.name} is missing or truncated")
        return np.asarray(np.memmap(path, dtype, mode="r")) if entry["count"] else np.empty(0, dtype)


def is_store(path: str | Path) -> bool:
    folder = path_of(path)
    # Corpora come with manifests too.
    has_own_files = (folder / SUBFOLDER).is_dir() or _array_path(folder, "train", "tokens").is_file()
    return (folder / MANIFEST).is_file() and has_own_files


def open_store(folder: str | Path) -> TokenStore:
    """One on gs:// is read from a copy in the user's cache, which is checked against the manifest as it is made."""
    if not is_store(folder):
        raise UserError(f"{folder} is not a token store. Make one with `isoflop prepare`.")
    return TokenStore(_cached(path_of(folder)) if is_remote(folder) else path_of(folder))


def prepare(
    paths: Paths,
    tokenizer: Tokenizer | str | Path,
    out: str | Path,
    validation_share: float = 0.01,
    *,
    known_hash: str | None = None,  # the paths' `corpus_hash`
) -> TokenStore:
    """Tokenises a corpus into the folder `out`, or returns the store there if it was made from the same inputs."""
    if not 0 <= validation_share < 1:
        raise UserError(f"The validation share must be at least 0 and below 1, not {validation_share}.")
    loaded = tokenizer if isinstance(tokenizer, Tokenizer) else load_tokenizer(tokenizer)
    folder, corpus = path_of(out), known_hash or corpus_hash(paths)
    inputs = {"corpus": corpus, "tokenizer": loaded.hash, "validation_share": float(validation_share)}

    def write(partial: Path) -> None:
        logger.info(f"Tokenising {', '.join(map(str, paths[:3]))}{', ...' if paths[3:] else ''}")
        # A first pass costs little beside tokenising, and finds a broken line before the slow part starts.
        held_out, characters = _choose_validation(read_documents(paths), validation_share)
        loaded.save(partial / SUBFOLDER)
        with closing(encode_documents(read_documents(paths), partial / SUBFOLDER, loaded.space, characters)) as marked:
            try:
                files = _write_arrays(partial, marked, held_out, loaded.size)
            except IndexError:  # a corpus that has grown overruns `held_out`
                require_unchanged(paths, corpus)
                raise
        require_unchanged(paths, corpus)
        manifest = {"inputs": inputs, "files": files}
        write_json(partial / MANIFEST, {"hash": digest(manifest), **manifest})
        train, validation = (files[_array_path(partial, split, "tokens").name]["count"] for split in SPLITS)
        logger.info(f"Stored {train:,} training and {validation:,} validation tokens")

    make_once(folder, [MANIFEST], write)
    if not is_store(folder):
        require_unused(folder)
    store = open_store(folder)
    if changed := [name.replace("_", " ") for name in inputs if inputs[name] != store.manifest["inputs"][name]]:
        raise UserError(
            f"{out} holds a token store made with another {' and '.join(changed)}, and was left as it is. "
            "Choose another --out."
        )
    return store


def _cached(folder: Path) -> Path:
    manifest = read_json(folder / MANIFEST)
    arrays = [_array_path(folder, split, name).name for split in SPLITS for name in ARRAYS]

    def write(partial: Path) -> None:
        logger.info(f"Fetching {folder}")
        tokenizer = [f"{SUBFOLDER}/{file.name}" for file in (folder / SUBFOLDER).iterdir()]
        try:
            download(folder, [*arrays, *tokenizer], partial)
            write_json(partial / MANIFEST, manifest)
            is_whole = TokenStore(partial).tokenizer is not None and all(
                file_digest(partial / name) == manifest["files"][name]["sha256"] for name in arrays
            )
        except (FileNotFoundError, UserError):
            is_whole = False
        if not is_whole:
            raise _damaged(folder, f"its files are not those that {MANIFEST} lists")

    local = user_cache() / "stores" / digest(manifest)[:32]
    make_once(local, [MANIFEST], write)
    return local


def _damaged(folder: Path, cause: str) -> UserError:
    return UserError(f"The token store {folder} is damaged: {cause}. Delete it and prepare it again.")


def _choose_validation(documents: Iterable[str], share: float) -> tuple[np.ndarray, int]:
    """bool [documents]: those with the lowest hashes, up to `share` of the characters. Duplicates go together.

    Also the number of characters.
    """
    hashes, lengths = array("Q"), array("Q")
    for document in documents:
        hashes.append(int.from_bytes(hashlib.sha256(document.encode()).digest()[:8]))
        lengths.append(len(document))
    _, ranks = np.unique(hashes, return_inverse=True)
    sizes = np.bincount(ranks, weights=lengths)  # of each distinct text with its copies, in order of hash
    target = share * sizes.sum()
    # Big documents stay in training, unless there are no small ones. The biggest always does.
    eligible = sizes <= max(2 * target, sizes.min())
    eligible[sizes.argmax()] = False
    taken_before = np.cumsum(sizes * eligible) - sizes
    if share and len(sizes) == 1:
        logger.warning("The corpus is a single document, so it has no validation split.")
    return (eligible & (taken_before < target))[ranks], int(sizes.sum())


def _write_arrays(folder: Path, marked: Iterable[bytes], held_out: np.ndarray, size: int) -> dict[str, Any]:
    """Writes both splits from the marked ids of `encode_documents`, and returns each file's entry for the manifest."""
    types = {"tokens": "<u2" if size <= 1 << 16 else "<u4", "sentences": OFFSET_TYPE, "documents": OFFSET_TYPE}
    paths = {(split, name): _array_path(folder, split, name) for split in SPLITS for name in ARRAYS}
    counts = dict.fromkeys(paths, 0)
    with ExitStack() as stack:
        files = {key: stack.enter_context(path.open("wb")) for key, path in paths.items()}

        def append(split: str, documents: np.ndarray, sentences: np.ndarray, tokens: np.ndarray) -> None:
            starts = (sentences + counts[split, "tokens"], documents + counts[split, "sentences"])
            for name, values in zip(ARRAYS, (tokens, *starts), strict=True):
                files[split, name].write(values.astype(types[name]).tobytes())
                counts[split, name] += len(values)

        finished, at_start, reported = 0, True, time.monotonic()
        for ids in (np.frombuffer(batch, np.uint32) for batch in marked if batch):
            ends = ids >= DOCUMENT_END
            opens = np.concatenate([[at_start], ends[:-1]])
            is_held = held_out[finished + np.cumsum(ends) - ends]
            for split, own in zip(SPLITS, (~is_held, is_held), strict=True):
                sentences = np.flatnonzero((opens | (ids & SENTENCE_START > 0))[own])
                append(split, np.flatnonzero(opens[own][sentences]), sentences, ids[own] & (SENTENCE_START - 1))
            finished, at_start = finished + int(ends.sum()), ends[-1]
            if time.monotonic() > reported + SECONDS_BETWEEN_REPORTS:
                logger.info(f"Tokenised {finished:,} of {len(held_out):,} documents")
                reported = time.monotonic()
        for split in SPLITS:  # the totals
            append(split, np.zeros(1, int), np.zeros(1, int), np.zeros(0, int))
    return {
        path.name: {"type": types[name], "count": counts[split, name], "sha256": file_digest(path)}
        for (split, name), path in paths.items()
    }


def _array_path(folder: Path, split: str, name: str) -> Path:
    return folder / f"{split}.{name}.bin"
