"""Several token stores read as one, each for a fixed share of the examples."""

import hashlib
import itertools
import logging
from collections.abc import Iterator, Sequence
from functools import cached_property, partial

import numpy as np

from isoflop.data.caching import remembered
from isoflop.data.shuffling import random_below
from isoflop.data.store import Split, TokenStore
from isoflop.data.tokenizer import Tokenizer
from isoflop.errors import UserError
from isoflop.files import digest

logger = logging.getLogger(__name__)

SHARE_BITS = 30
TOKENS_WORTH_REMEMBERING = 10_000_000


class MixedStore(TokenStore):
    """Get one from `Corpus.store`. Neither the parts' order nor the weights' scale matters."""

    def __init__(self, parts: Sequence[tuple[TokenStore, float]]) -> None:
        total = sum(weight for _, weight in parts)
        drawn = sorted((part for part in parts if part[1]), key=lambda part: (_text(part[0]), part[1]))
        self._stores = [store for store, _ in drawn]
        self._weights = [float(f"{weight / total:.12g}") for _, weight in drawn]
        if len({store.tokenizer.hash for store in self._stores}) > 1:
            names = ", ".join(str(store.folder) for store in self._stores)
            raise UserError(f"The token stores {names} have different tokenizers. Prepare them all with one.")
        texts = [[_text(store), weight] for store, weight in zip(self._stores, self._weights, strict=True)]
        self.manifest = {
            "inputs": {"corpus": digest(texts), "tokenizer": self.tokenizer.hash},
            "stores": [store.hash for store in self._stores],
        }
        self.hash = digest(self.manifest)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return self._stores[0].tokenizer

    def split(self, split: str) -> Split:
        raise UserError("A mixture has no arrays of its own. Draw batches from it, or read each of its parts(split).")

    def parts(self, split: str) -> list[tuple[TokenStore, float]]:
        return self._validated if split == "validation" else list(zip(self._stores, self._weights, strict=True))

    def tokens(self, split: str) -> int:
        """How many tokens can be drawn before any part repeats."""
        return min((round(store.tokens(split) / share) for store, share in self.parts(split)), default=0)

    @cached_property
    def token_shares(self) -> np.ndarray:
        return np.sum([share * store.token_shares for store, share in self.parts("train")], axis=0)

    def require_tokenizer(self, tokenizer: Tokenizer) -> None:
        self._stores[0].require_tokenizer(tokenizer)

    @cached_property
    def _validated(self) -> list[tuple[TokenStore, float]]:
        """The parts, each without the validation documents that another one trains on."""
        find = partial(_trained_on, self._stores)
        is_large = sum(store.tokens("train") for store in self._stores) > TOKENS_WORTH_REMEMBERING
        leaks = remembered(["trained on", self.manifest["stores"]], find) if is_large else find()
        parts = []
        for store, weight, leaked in zip(self._stores, self._weights, leaks, strict=True):
            if leaked:
                logger.info(f"{store.folder}: left out {len(leaked):,} validation documents that other parts train on")
                store = store.with_validation(_without(store.split("validation"), leaked))
            if store.tokens("validation"):
                parts.append((store, weight))
            else:
                logger.warning(f"{store.folder} has no validation documents, so the validation loss leaves it out.")
        total = sum(weight for _, weight in parts)
        return [(store, weight / total) for store, weight in parts]


def deal(indices: np.ndarray, shares: Sequence[float]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each part, which of `indices` [n] go to it, and how many examples it has had before each of them.

    The first part takes example i where round(i * share) steps up, and the others share what is left in the same
    way. So after any number of examples, a part is off by less than half an example for each part.
    """
    rows, places = np.arange(len(indices)), np.asarray(indices, np.int64)
    for number, share in enumerate(shares):
        ratio = round(share / sum(shares[number:]) * (1 << SHARE_BITS))
        before = _scaled(places, ratio)
        taken = _scaled(places + 1, ratio) > before
        yield rows[taken], before[taken]
        rows, places = rows[~taken], (places - before)[~taken]


def part_seed(seed: int, part: int) -> int:
    """Keeps the parts' random draws apart. A store on its own has the seed as it is."""
    return int(random_below(1 << 62, seed, part)[0]) if part else seed


def _scaled(counts: np.ndarray, ratio: int) -> np.ndarray:
    """round(counts * ratio / 2 ** SHARE_BITS), exactly and without overflow."""
    high, low = np.divmod(counts, 1 << SHARE_BITS)
    return high * ratio + ((low * ratio + (1 << SHARE_BITS - 1)) >> SHARE_BITS)


def _text(store: TokenStore) -> str:
    return store.manifest["inputs"]["corpus"]


def _trained_on(stores: Sequence[TokenStore]) -> list[list[int]]:
    """For each store, the validation documents whose tokens are a training document of another."""
    held = [list(_document_hashes(store.split("validation"))) for store in stores]
    wanted = set(itertools.chain.from_iterable(held))
    trained = [wanted.intersection(_document_hashes(store.split("train"))) for store in stores]
    others = (set().union(*trained[:part], *trained[part + 1 :]) for part in range(len(stores)))
    return [[number for number, key in enumerate(own) if key in seen] for own, seen in zip(held, others, strict=True)]


def _document_hashes(split: Split) -> Iterator[bytes]:
    bounds = split.sentences[split.documents]
    return (hashlib.sha256(split.tokens[start:end].data).digest() for start, end in itertools.pairwise(bounds))


def _without(split: Split, documents: list[int]) -> Split:
    sentence_counts, token_counts = np.diff(split.documents), np.diff(split.sentences)
    kept = np.isin(np.arange(len(sentence_counts)), documents, invert=True)
    kept_sentences = np.repeat(kept, sentence_counts)
    starts = (np.append(0, np.cumsum(counts)) for counts in (token_counts[kept_sentences], sentence_counts[kept]))
    return Split(split.tokens[np.repeat(kept_sentences, token_counts)], *starts)
