"""The token store: a corpus tokenised once, memory-mapped, with its document and sentence boundaries."""

import hashlib
import itertools
import logging
import time
from array import array
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from isoflop.data.documents import Paths, corpus_hash, read_documents
from isoflop.data.sentences import passages, sentence_starts
from isoflop.data.tokenizer import SUBFOLDER, Tokenizer, load_tokenizer
from isoflop.errors import UserError, unknown
from isoflop.files import digest, file_digest, new_folder, read_json, require_unused, write_json

logger = logging.getLogger(__name__)

MANIFEST = "manifest.json"
SPLITS = ("train", "validation")
ARRAYS = ("tokens", "sentences", "documents")
OFFSET_TYPE = "<i8"
BATCH_CHARACTERS = 1_000_000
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
            raise self._damaged(f"{MANIFEST} was changed")
        self._splits = {split: Split(*(self._map(split, name) for name in ARRAYS)) for split in SPLITS}

    @cached_property
    def tokenizer(self) -> Tokenizer:
        tokenizer = load_tokenizer(self.folder / SUBFOLDER)
        if tokenizer.hash != self.manifest["inputs"]["tokenizer"]:
            raise self._damaged("its tokenizer was changed")
        return tokenizer

    def split(self, split: str) -> Split:
        if split not in SPLITS:
            raise unknown("split", split, SPLITS)
        return self._splits[split]

    def tokens(self, split: str) -> int:
        """How many tokens the split has, with each document's end token."""
        return len(self.split(split).tokens)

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
            raise self._damaged(f"{path.name} is missing or truncated")
        return np.asarray(np.memmap(path, dtype, mode="r")) if entry["count"] else np.empty(0, dtype)

    def _damaged(self, cause: str) -> UserError:
        return UserError(f"The token store {self.folder} is damaged: {cause}. Delete it and prepare it again.")


def is_store(path: str | Path) -> bool:
    folder = Path(path)
    # Corpora come with manifests too.
    has_own_files = (folder / SUBFOLDER).is_dir() or _array_path(folder, "train", "tokens").is_file()
    return (folder / MANIFEST).is_file() and has_own_files


def open_store(folder: str | Path) -> TokenStore:
    if not is_store(folder):
        raise UserError(f"{folder} is not a token store. Make one with `isoflop prepare`.")
    return TokenStore(Path(folder))


def prepare(
    paths: Paths, tokenizer: Tokenizer | str | Path, out: str | Path, validation_share: float = 0.01
) -> TokenStore:
    """Tokenises a corpus into the folder `out`, or returns the store there if it was made from the same inputs."""
    if not 0 <= validation_share < 1:
        raise UserError(f"The validation share must be at least 0 and below 1, not {validation_share}.")
    if not isinstance(tokenizer, Tokenizer):
        tokenizer = load_tokenizer(tokenizer)
    inputs = {"corpus": corpus_hash(paths), "tokenizer": tokenizer.hash, "validation_share": float(validation_share)}
    if is_store(out):
        store = open_store(out)
        if changed := [name.replace("_", " ") for name in inputs if inputs[name] != store.manifest["inputs"][name]]:
            raise UserError(
                f"{out} holds a token store made with another {' and '.join(changed)}, and was left as it is. "
                "Choose another --out."
            )
        return store
    require_unused(Path(out))

    # A first pass costs little beside tokenising, and finds a broken line before the slow part starts.
    held_out = _choose_validation(read_documents(paths), validation_share)
    with new_folder(Path(out)) as folder:
        files = _write_arrays(folder, read_documents(paths), held_out, tokenizer)
        tokenizer.save(folder / SUBFOLDER)
        manifest = {"inputs": inputs, "files": files}
        write_json(folder / MANIFEST, {"hash": digest(manifest), **manifest})
    store = open_store(out)
    logger.info(f"Stored {store.tokens('train'):,} training and {store.tokens('validation'):,} validation tokens")
    return store


def _choose_validation(documents: Iterable[str], share: float) -> np.ndarray:
    """bool [documents]: those with the lowest hashes, up to `share` of the characters. Duplicates go together."""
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
    return (eligible & (taken_before < target))[ranks]


def _write_arrays(folder: Path, documents: Iterable[str], held_out: np.ndarray, tokenizer: Tokenizer) -> dict[str, Any]:
    """Writes both splits, and returns each file's entry for the manifest."""
    types = {
        "tokens": "<u2" if tokenizer.size <= 1 << 16 else "<u4",
        "sentences": OFFSET_TYPE,
        "documents": OFFSET_TYPE,
    }
    paths = {(split, name): _array_path(folder, split, name) for split in SPLITS for name in ARRAYS}
    counts = dict.fromkeys(paths, 0)
    with ExitStack() as stack:
        files = {key: stack.enter_context(path.open("wb")) for key, path in paths.items()}

        def append(split: str, name: str, values: list[int]) -> None:
            files[split, name].write(np.array(values, types[name]).tobytes())
            counts[split, name] += len(values)

        reported = time.monotonic()
        for number, (ids, starts) in enumerate(_tokenize(documents, tokenizer)):
            split = "validation" if held_out[number] else "train"
            offset = counts[split, "tokens"]
            append(split, "documents", [counts[split, "sentences"]])
            append(split, "sentences", [offset + start for start in starts])
            append(split, "tokens", ids)
            if time.monotonic() > reported + SECONDS_BETWEEN_REPORTS:
                logger.info(f"Tokenised {number + 1:,} of {len(held_out):,} documents")
                reported = time.monotonic()
        for split in SPLITS:
            append(split, "documents", [counts[split, "sentences"]])
            append(split, "sentences", [counts[split, "tokens"]])
    return {
        path.name: {"type": types[name], "count": counts[split, name], "sha256": file_digest(path)}
        for (split, name), path in paths.items()
    }


def _tokenize(documents: Iterable[str], tokenizer: Tokenizer) -> Iterator[tuple[list[int], list[int]]]:
    """Each document's ids with the end token, and where its sentences start among them."""
    ids: list[int] = []
    starts = {0}
    with ThreadPoolExecutor(max_workers=1) as worker:
        jobs = (
            (batch, worker.submit(tokenizer.encode_with_offsets, [text for text, _ in batch]))
            for batch in _batches(documents, tokenizer.space)
        )
        # Drawing jobs in pairs starts the next one, so the cores tokenise while this thread reads and writes.
        encoded = (zip(batch, job.result(), strict=True) for (batch, job), _ in itertools.pairwise(jobs))
        for (text, is_last), encoding in itertools.chain.from_iterable(encoded):
            found = map(encoding.char_to_token, sentence_starts(text))
            starts.update(len(ids) + start for start in found if start is not None)
            ids += encoding.ids
            if is_last:
                ids.append(tokenizer.special.end)
                yield ids, sorted(starts)
                ids, starts = [], {0}


def _batches(documents: Iterable[str], space: str) -> Iterator[list[tuple[str, bool]]]:
    """Enough passages at a time to keep every core busy, each with whether it ends its document; then none."""
    batch: list[tuple[str, bool]] = []
    size = 0
    for document in documents:
        parts = list(passages(document, space))
        for number, part in enumerate(parts, start=1):
            batch.append((part, number == len(parts)))
            size += len(part)
            if size >= BATCH_CHARACTERS:
                yield batch
                batch, size = [], 0
    yield batch
    yield []


def _array_path(folder: Path, split: str, name: str) -> Path:
    return folder / f"{split}.{name}.bin"
