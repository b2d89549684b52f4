"""Scores of generated texts against one or more references each, as fractions."""

import re
import string
import unicodedata
from collections import Counter
from collections.abc import Sequence
from itertools import zip_longest
from statistics import fmean
from types import SimpleNamespace

References = Sequence[Sequence[str]]

HAN = "\u3400-\u9fff"
UNSPACED = f"[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff{HAN}]"  # Thai, Lao, Burmese, Khmer, kana and Han
NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


def bleu(references: References, texts: Sequence[str]) -> float:
    """sacreBLEU's corpus score. Scripts without spaces are scored by character."""
    from sacrebleu.metrics import BLEU

    sample = "".join(first for first, *_ in references)
    tokenizer = "13a"
    if len(re.findall(UNSPACED, sample)) > len(sample) / 3:
        tokenizer = "char" if re.search(f"(?![{HAN}]){UNSPACED}{{3}}", sample) else "zh"
    streams = [list(stream) for stream in zip_longest(*references)]
    return min(BLEU(tokenize=tokenizer, force=True).corpus_score(list(texts), streams).score / 100, 1)


def rouge(metric: str, references: References, texts: Sequence[str]) -> float:
    """The mean F-measure against each text's best reference, with stemming."""
    from rouge_score.rouge_scorer import RougeScorer
    from rouge_score.tokenizers import DefaultTokenizer

    latin = RougeScorer([metric], tokenizer=DefaultTokenizer(use_stemmer=True))
    # That tokenizer keeps only a-z and digits, so it would give other scripts 0.
    other = RougeScorer([metric], tokenizer=SimpleNamespace(tokenize=_words))
    return fmean(
        (latin if _is_latin("".join(truths)) else other).score_multi(truths, text)[metric].fmeasure
        for truths, text in zip(references, texts, strict=True)
    )


def squad(metric: str, references: References, texts: Sequence[str]) -> float:
    """SQuAD's `exact_match` or `f1`: of words, without case, punctuation and articles, against the best answer."""

    def words(text: str) -> list[str]:
        return re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(NO_PUNCTUATION)).split()

    def agreement(truth: list[str], found: list[str]) -> float:
        if metric == "exact_match":
            return truth == found
        return 2 * (Counter(truth) & Counter(found)).total() / max(len(truth) + len(found), 1)

    return fmean(
        max(agreement(words(truth), words(text)) for truth in truths)
        for truths, text in zip(references, texts, strict=True)
    )


def _is_latin(text: str) -> bool:
    letters = [character.isascii() for character in text if character.isalpha()]
    return sum(letters) >= 0.9 * len(letters)


def _words(text: str) -> list[str]:
    # By category, since \w leaves out the vowel signs of Indic scripts.
    kept = (character if unicodedata.category(character)[0] in "LMN" else " " for character in text.casefold())
    return re.sub(UNSPACED, r" \g<0> ", unicodedata.normalize("NFC", "".join(kept))).split()
