"""From what a user names as the corpus to a token store."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from isoflop.data.documents import corpus_hash, find_files, read_documents
from isoflop.data.store import TokenStore, is_store, open_store, prepare
from isoflop.data.tokenizer import Tokenizer, load_tokenizer
from isoflop.data.tokenizer_training import train_tokenizer
from isoflop.files import digest
from isoflop.settings import require, to_record

logger = logging.getLogger(__name__)

SAMPLE_CHARACTERS = 2_000_000


@dataclass(frozen=True)
class TokenizerConfig:
    source: str | None = None  # a folder or a Hub name; None trains one on the corpus, of the model's vocabulary size
    kind: Literal["wordpiece", "bpe", "unigram"] = "wordpiece"
    lowercase: bool = True


@dataclass(frozen=True)
class Corpus:
    """Text files, or one token store. What is derived from them is kept in `cache`, named by its inputs' hash."""

    paths: Sequence[str | Path]
    cache: Path

    def __post_init__(self) -> None:
        require(self.paths, "No corpus was given. Name text, JSON Lines or Parquet files or folders with --corpus.")
        stores = [path for path in self.paths if is_store(path)]
        require(
            not stores or len(self.paths) == 1, "A token store must be the only corpus. Prepare the texts together."
        )
        if not stores:
            for path in self.paths:
                require(
                    not self.cache.resolve().is_relative_to(Path(path).expanduser().resolve()),
                    f"{self.cache} lies in the corpus {path}, and would be read as text. Choose another --out.",
                )
            find_files(self.paths)

    def tokenizer(self, config: TokenizerConfig, size: int, required: Tokenizer | None = None) -> Tokenizer:
        """The tokenizer that a trained model requires, or the one named, or the store's, or a new one."""
        named = load_tokenizer(config.source) if config.source else None
        if named and required:
            require(
                required.stems_from(named),
                f"The tokenizer {config.source} is not the one that the trained model uses. Leave it out.",
            )
        chosen = required or named
        if (chosen or is_store(self.paths[0])) and config != TokenizerConfig(config.source):
            logger.warning("No tokenizer is trained here, so tokenizer.kind and tokenizer.lowercase have no effect.")
        if is_store(self.paths[0]):
            store = open_store(self.paths[0])
            store.require_tokenizer(chosen or store.tokenizer)
            return store.tokenizer
        if chosen:
            return chosen
        folder = self.cache / f"tokenizer-{digest([corpus_hash(self.paths), to_record(config), size])[:12]}"
        if folder.exists():
            return load_tokenizer(folder)
        return train_tokenizer(self.paths, config.kind, size, folder, config.lowercase)

    def store(self, tokenizer: Tokenizer) -> TokenStore:
        if is_store(self.paths[0]):
            return open_store(self.paths[0])
        folder = self.cache / f"store-{digest([corpus_hash(self.paths), tokenizer.hash])[:12]}"
        if not folder.exists():
            logger.info("Tokenising the corpus")
        return prepare(self.paths, tokenizer, folder)

    def estimate_tokens(self, tokenizer: Tokenizer) -> int:
        """The corpus's size, from a piece of every so many documents. Exact for a store."""
        if is_store(self.paths[0]):
            return open_store(self.paths[0]).tokens("train")
        sample: list[str] = []
        characters, documents, stride = 0, 0, 1
        for documents, text in enumerate(read_documents(self.paths), 1):
            characters += len(text)
            if (documents - 1) % stride == 0:
                sample.append(text[len(text) // 2 :][:2000] if len(text) > 4000 else text)
                if len(sample) * 2000 > SAMPLE_CHARACTERS:
                    sample, stride = sample[::2], 2 * stride
        return documents + round(characters * sum(map(len, tokenizer.encode(sample))) / sum(map(len, sample)))
