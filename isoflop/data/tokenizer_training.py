"""Trains WordPiece, BPE, unigram and byte-level tokenizers. The same corpus always gives the same tokenizer."""

import io
import itertools
import logging
import random
import re
from collections import Counter
from pathlib import Path

import numpy as np
import sentencepiece
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, trainers

from isoflop.data.documents import Paths, empty_corpus, find_files, read_file
from isoflop.data.sentencepiece_models import SentencePieceModel, build_model
from isoflop.data.sentences import passages
from isoflop.data.tokenizer import Tokenizer
from isoflop.data.tokenizer_families import (
    BERT_TOKENS,
    byte_fallback_decoder,
    sentinel,
    set_bert_template,
    set_sentencepiece_steps,
)
from isoflop.errors import UserError, unknown
from isoflop.files import new_folder, require_unused

logger = logging.getLogger(__name__)

KINDS = ("wordpiece", "bpe", "unigram", "bytes")
SMALLEST_SIZE = 32
SENTINELS = 100
ALPHABET_SHARE = 0.75  # the most of a vocabulary that goes to single characters
COVERAGE_LIMITS = (0.98, 0.9995)  # SentencePiece's least and its default
BYTE_FALLBACK_SIZE = 2_048  # from here on, a vocabulary can spare 256 ids so that no text is unknown
SAMPLE_PER_PIECE = 1_500  # characters
SAMPLE_LIMITS = (2_000_000, 100_000_000)
READ_LIMIT = 2_000_000_000  # characters looked at for the sample, shared among the files
UNKNOWN = BERT_TOKENS["unk_token"]
ROLES = BERT_TOKENS | {"bos_token": BERT_TOKENS["cls_token"], "eos_token": BERT_TOKENS["sep_token"]}


def train_tokenizer(paths: Paths, kind: str, size: int, out: str | Path, lowercase: bool = False) -> Tokenizer:
    """Trains a tokenizer of `size` ids, special tokens included, and saves it in the new folder `out`."""
    if kind not in KINDS:
        raise unknown("tokenizer kind", kind, KINDS)
    if size < SMALLEST_SIZE:
        raise UserError(f"A vocabulary of {size} is too small. Use a size of at least {SMALLEST_SIZE}.")
    require_unused(Path(out))
    sample = _sample(paths, min(max(size * SAMPLE_PER_PIECE, SAMPLE_LIMITS[0]), SAMPLE_LIMITS[1]))
    logger.info(f"Training a {kind} tokenizer of {size:,} pieces on {sum(map(len, sample)):,} characters")

    special = [*BERT_TOKENS.values(), *map(sentinel, range(min(SENTINELS, size // 8)))]
    if kind == "wordpiece":
        backend = _train_wordpiece(sample, size, special, lowercase)
    elif kind == "bytes":
        backend = _train_bytes(sample, size, special, lowercase)
    else:
        backend = _train_sentencepiece(sample, kind, size, special, lowercase)
    backend.add_special_tokens(special)
    set_bert_template(backend, ROLES)

    tokenizer = Tokenizer(backend, ROLES)
    if tokenizer.size < size:
        logger.warning(f"The corpus has enough text for only {tokenizer.size:,} of the {size:,} pieces.")
    with new_folder(Path(out)) as folder:
        tokenizer.save(folder)
    return tokenizer


def _sample(paths: Paths, characters: int) -> list[str]:
    """Passages drawn evenly from the corpus: about `characters` in all, and never many more in memory."""
    files = find_files(paths)
    generator = random.Random(0)
    kept: list[tuple[float, str]] = []
    held, rate = 0, 1.0
    for file in files:
        read = 0
        for passage in (passage for document in read_file(file) for passage in passages(document)):
            if (draw := generator.random()) < rate:
                kept.append((draw, passage))
                held += len(passage)
            if held > 1.1 * characters:
                rate *= 0.9
                kept = [entry for entry in kept if entry[0] < rate]
                held = sum(len(text) for _, text in kept)
            read += len(passage)
            if read > max(READ_LIMIT // len(files), characters):
                logger.info(f"Sampling from the first {read:,} characters of {file}")
                break
    if not kept:
        raise empty_corpus(paths)
    return [text for _, text in kept]


def _train_wordpiece(sample: list[str], size: int, special: list[str], lowercase: bool) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(models.WordPiece(unk_token=UNKNOWN))
    # Stripping accents, as BERT does, would merge different German, Turkish and Japanese words.
    clean = normalizers.BertNormalizer(strip_accents=False, lowercase=lowercase)
    backend.normalizer = normalizers.Sequence([normalizers.NFC(), clean])
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()

    # The trainer breaks ties by id, and numbers characters in the order of a hash table. Giving it every
    # one-character piece up front, as if special, is what makes it repeatable.
    letters = _alphabet(sample, backend, room=int((size - len(special)) * ALPHABET_SHARE))
    alphabet = [piece for piece in letters if len(piece) == 1]
    trainer = trainers.WordPieceTrainer(
        vocab_size=size,
        special_tokens=[*special, *letters],
        initial_alphabet=alphabet,
        limit_alphabet=len(alphabet),
        show_progress=False,
    )
    learner = tokenizers.Tokenizer.from_str(backend.to_str())
    learner.train_from_iterator(sample, trainer)
    backend.model = models.WordPiece(learner.get_vocab(with_added_tokens=False), unk_token=UNKNOWN)
    return backend


def _train_bytes(sample: list[str], size: int, special: list[str], lowercase: bool) -> tokenizers.Tokenizer:
    """BPE over bytes, as GPT-2 and Llama 3 have. It alone keeps line breaks and indentation, for a model to write."""
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    if size < len(special) + len(alphabet):
        raise UserError(f"A vocabulary of {size} cannot hold every byte. Use a size of at least 300.")
    backend = tokenizers.Tokenizer(models.BPE())
    backend.normalizer = normalizers.Sequence([normalizers.Lowercase()] if lowercase else [])
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(sample, trainer)
    return backend


def _alphabet(sample: list[str], backend: tokenizers.Tokenizer, room: int) -> list[str]:
    """The one-character pieces ("a", "##a") of the commonest characters, as many as fit in `room`."""

    def words(text: str) -> list[str]:
        return [word for word, _ in backend.pre_tokenizer.pre_tokenize_str(backend.normalizer.normalize_str(text))]

    pieces: dict[str, None] = {}
    for raw, _ in _character_counts(sample):
        for character in "".join(words(raw)):
            stands_alone = len(words(character * 2)) == 2  # punctuation and Chinese characters
            pieces |= dict.fromkeys([character] if stands_alone else [character, f"##{character}"])
        if len(pieces) >= room:
            logger.warning("The vocabulary has no room for the corpus's rarest characters, which become [UNK].")
            break
    return list(pieces)


def _character_counts(sample: list[str]) -> list[tuple[str, int]]:
    """Commonest first."""
    return Counter(itertools.chain.from_iterable(sample)).most_common()


def _train_sentencepiece(
    sample: list[str], kind: str, size: int, special: list[str], lowercase: bool
) -> tokenizers.Tokenizer:
    # SentencePiece is given text that is already normalised, so that training and encoding cannot disagree.
    steps = [normalizers.NFKC(), *([normalizers.Lowercase()] if lowercase else [])]
    normalize = normalizers.Sequence(steps).normalize_str
    byte_fallback = size >= BYTE_FALLBACK_SIZE
    sample = [" ".join(normalize(passage).split()) for passage in sample]
    counts = [count for _, count in _character_counts(sample)]
    room = int((size - len(special) - 256 * byte_fallback) * ALPHABET_SHARE)
    coverage = sum(counts[:room]) / sum(counts)
    file = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(sample),
            model_writer=file,
            model_type=kind,
            vocab_size=size,
            hard_vocab_limit=False,
            byte_fallback=byte_fallback,
            character_coverage=1.0 if coverage == 1 and not byte_fallback else np.clip(coverage, *COVERAGE_LIMITS),
            normalization_rule_name="identity",
            max_sentence_length=1 << 20,
            unk_piece=UNKNOWN,
            unk_id=special.index(UNKNOWN),
            bos_id=-1,
            eos_id=-1,
            control_symbols=[token for token in special if token != UNKNOWN],
            num_threads=8,  # fixed, because it decides the order of sums
            minloglevel=2,
        )
    except RuntimeError as error:
        if needed := re.search(r"smaller than required_chars\. \d+ vs (\d+)", str(error)):
            raise UserError(
                f"A vocabulary of {size:,} cannot hold this corpus's characters. Use a size well over {needed[1]}."
            ) from error
        raise UserError(f"SentencePiece could not train on this corpus: {error}") from error

    model = SentencePieceModel(file.getvalue())
    # Scores of a few binary digits come back from JSON exactly, so ties fall the same way after saving.
    pieces = [(piece, round(score * 1024) / 1024) for piece, score in model.pieces]
    backend = tokenizers.Tokenizer(build_model(model.kind, pieces, UNKNOWN, special, byte_fallback))
    set_sentencepiece_steps(backend, {}, *steps)
    backend.decoder = byte_fallback_decoder()
    return backend
