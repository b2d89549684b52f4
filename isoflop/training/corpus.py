"""From what a user names as the corpus to a token store, or a mixture of them."""

import logging
import math
import os
import re
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from pathlib import Path
from typing import Literal

from isoflop.data.caching import download, make_once
from isoflop.data.documents import Paths, corpus_hash, find_files, path_of, read_documents, require_unchanged
from isoflop.data.hub_corpora import hub_corpus
from isoflop.data.mixtures import MixedStore
from isoflop.data.store import TokenStore, is_store, open_store, prepare
from isoflop.data.tokenizer import Tokenizer, load_tokenizer
from isoflop.data.tokenizer_training import train_tokenizer
from isoflop.files import absolute, as_path, digest, is_remote, read_json, write_json
from isoflop.settings import require, to_record

logger = logging.getLogger(__name__)

# One source, several that are read together, or a mixture: a weight for each source, or each written `source:weight`.
Sources = str | Path | Sequence[str | Path] | Mapping[str, float] | Mapping[Path, float]

WEIGHTED = re.compile(r"(.+):([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)", re.DOTALL)
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")
PIN = "source.json"
SAMPLE_CHARACTERS = 2_000_000


@dataclass(frozen=True)
class TokenizerConfig:
    source: str | None = None  # a folder or a Hub name; None trains one on the corpus, of the model's vocabulary size
    kind: Literal["wordpiece", "bpe", "unigram", "bytes"] = "wordpiece"
    lowercase: bool = True


class Corpus:
    """Texts, a token store, or a mixture of those. What is derived from them is kept in `cache`, named by hash."""

    def __init__(self, sources: Sources, cache: str | Path) -> None:
        self.cache = as_path(cache)
        self._parts = [_Part(paths, weight, self.cache) for paths, weight in weighted_parts(sources)]
        self._trained: dict[Path, Tokenizer] = {}
        self._stores: dict[str, TokenStore] = {}

    def tokenizer(self, config: TokenizerConfig, size: int, required: Tokenizer | None = None) -> Tokenizer:
        """The tokenizer that a trained model requires, or the one named, or the stores', or a new one."""
        named = load_tokenizer(config.source) if config.source else None
        if named and required:
            require(
                required.stems_from(named),
                f"The tokenizer {config.source} is not the one that the trained model uses. Leave it out.",
            )
        chosen = required or named
        stores = [part.prepared for part in self._parts if part.prepared]
        if (chosen or stores) and config != TokenizerConfig(config.source):
            logger.warning("No tokenizer is trained here, so tokenizer.kind and tokenizer.lowercase have no effect.")
        for store in stores:
            store.require_tokenizer(chosen or stores[0].tokenizer)
        return stores[0].tokenizer if stores else chosen or self._train(config, size)

    def store(self, tokenizer: Tokenizer) -> TokenStore:
        if tokenizer.hash not in self._stores:
            parts = [(part.store(tokenizer), part.weight) for part in self._parts if part.weight]
            self._stores[tokenizer.hash] = MixedStore(parts) if len(parts) > 1 else parts[0][0]
        return self._stores[tokenizer.hash]

    def estimate_tokens(self, tokenizer: Tokenizer) -> int:
        """The size of one epoch, which for a mixture ends when any part starts to repeat. Exact for stores."""
        total = sum(part.weight for part in self._parts)
        return min(round(part.estimate_tokens(tokenizer) * total / part.weight) for part in self._parts if part.weight)

    def _train(self, config: TokenizerConfig, size: int) -> Tokenizer:
        """On all the text, whatever its weight, so that other weights can use the same stores."""
        parts = sorted(self._parts, key=lambda part: part.hash)
        folder = self.cache / f"tokenizer-{digest([*(part.hash for part in parts), to_record(config), size])[:12]}"

        def write(partial: Path) -> None:
            files = {absolute(file): file for part in parts for file in find_files(part.paths)}
            paths = list(files.values()) if len(parts) > 1 else parts[0].paths
            train_tokenizer(paths, config.kind, size, partial, config.lowercase)
            for part in parts:
                require_unchanged(part.paths, part.hash)

        if folder not in self._trained:
            make_once(folder, TOKENIZER_FILES, write)
            with tempfile.TemporaryDirectory() as copy:
                if is_remote(folder):
                    download(folder, TOKENIZER_FILES, Path(copy))
                self._trained[folder] = load_tokenizer(Path(copy) if is_remote(folder) else folder)
        return self._trained[folder]


def weighted_parts(sources: Sources) -> list[tuple[Paths, float]]:
    """The paths and weight of each part. Sources without weights are one part."""
    listed = [sources] if isinstance(sources, str | os.PathLike) else list(sources)
    require(listed, "No corpus was given. Name text, JSON Lines or Parquet files or folders with --corpus.")
    pairs: list[tuple[str | Path, float | None]]
    pairs = [*sources.items()] if isinstance(sources, Mapping) else [*map(_split_weight, listed)]
    if not isinstance(sources, Mapping) and all(weight is None for _, weight in pairs):
        return [(listed, 1.0)]
    parts: dict[str, tuple[Paths, float]] = {}
    for source, weight in pairs:
        require(weight is not None, f"{source} has no weight, and other parts do. Give it one, as in {source}:0.5.")
        is_weight = isinstance(weight, Real) and not isinstance(weight, bool) and 0 <= float(weight) < math.inf
        require(is_weight, f"The weight of {source} must be a number from 0 up, not {weight!r}.")
        place = str(hub_corpus(source) or absolute(path_of(source)))
        require(place not in parts, f"{source} is in the mixture twice. Name it once, with the sum of its weights.")
        parts[place] = ([source], float(weight or 0))
    require(any(weight for _, weight in parts.values()), "Every weight in the mixture is 0. Raise at least one.")
    return list(parts.values())


def missing_sources(sources: Sources) -> list[str | Path]:
    """The paths that do not exist. The Hub is not asked."""
    paths = [path for paths, _ in weighted_parts(sources) for path in paths] if sources else []
    return [path for path in paths if not str(path).startswith("hf:/") and not path_of(path).exists()]


def _split_weight(source: str | Path) -> tuple[str | Path, float | None]:
    match = WEIGHTED.fullmatch(source) if isinstance(source, str) else None
    return (match[1], float(match[2])) if match and not path_of(source).exists() else (source, None)


class _Part:
    """Texts that are tokenised together, or one token store."""

    def __init__(self, sources: Paths, weight: float, cache: Path) -> None:
        self._sources, self.weight, self._cache = sources, weight, cache
        places = [source for source in sources if not hub_corpus(source)]
        stores = [place for place in places if is_store(place)]
        require(
            not stores or len(sources) == 1,
            "A token store must be the only corpus, or part of a mixture. Give each a weight, as in store/:0.7.",
        )
        self.prepared = open_store(stores[0]) if stores else None
        if places and not stores:
            for place in places:
                require(
                    not f"{absolute(cache)}/".startswith(f"{absolute(path_of(place))}".rstrip("/") + "/"),
                    f"{cache} lies in the corpus {place}, and would be read as text. Choose another --out.",
                )
            find_files(places)

    @cached_property
    def paths(self) -> Paths:
        return [self._pinned(source) for source in self._sources]

    @cached_property
    def hash(self) -> str:
        return corpus_hash(self.paths)

    def store(self, tokenizer: Tokenizer) -> TokenStore:
        if self.prepared:
            return self.prepared
        folder = self._cache / f"store-{digest([self.hash, tokenizer.hash])[:12]}"
        return prepare(self.paths, tokenizer, folder, known_hash=self.hash)

    def estimate_tokens(self, tokenizer: Tokenizer) -> int:
        """From a piece of every so many documents."""
        if self.prepared:
            return self.prepared.tokens("train")
        sample: list[str] = []
        characters, documents, stride = 0, 0, 1
        for documents, text in enumerate(read_documents(self.paths), 1):
            characters += len(text)
            if (documents - 1) % stride == 0:
                sample.append(text[len(text) // 2 :][:2000] if len(text) > 4000 else text)
                if len(sample) * 2000 > SAMPLE_CHARACTERS:
                    sample, stride = sample[::2], 2 * stride
        return documents + round(characters * sum(map(len, tokenizer.encode(sample))) / sum(map(len, sample)))

    def _pinned(self, source: str | Path) -> str | Path:
        """All who share the cache read a Hub corpus at the commit that the first of them found."""
        if not (named := hub_corpus(source)):
            return source
        folder = self._cache / f"hub-{digest(str(named))[:12]}"

        def write(partial: Path) -> None:
            named.files()  # pins nothing that cannot be read
            write_json(partial / PIN, {"source": str(named.pinned())})

        make_once(folder, [PIN], write)
        return read_json(folder / PIN)["source"]
