"""Where a text may be cut without changing its ids, so that each distinct word is tokenised only once."""

import re
from typing import Any

# A word keeps the white space before it.
WHOLE = re.compile(r".+", re.DOTALL)
SPACED = re.compile(r".[^ \n]*", re.DOTALL)
LIKE_BERT = re.compile(r'.[^ \n,.;:!?")\-\u4e00-\u9fff]*', re.DOTALL)  # also before punctuation and Chinese
AFTER_VISIBLE = re.compile(r"\s*+\S++(?:[^\S \n]\s*+\S*+)*+|\s+")  # never cuts a run of white space
# None of these looks across a space or a line break.
LOCAL_NORMALIZERS = {"BertNormalizer", "Lowercase", "NFC", "NFD", "NFKC", "NFKD", "Precompiled", "StripAccents"}


def word_pattern(description: dict[str, Any], finds_special: bool = False) -> re.Pattern:
    """Cuts text only where the tokenizer that tokenizer.json describes would cut it too, whatever lies around."""
    normalizers = _steps(description["normalizer"], "normalizers")
    first, *later = _steps(description["pre_tokenizer"], "pretokenizers") or [{"type": None}]
    kinds = {step["type"] for step in normalizers if step.get("pattern") not in ({"String": "``"}, {"String": "''"})}
    added = [token for token in description["added_tokens"] if finds_special or not token["special"]]
    if any(token["rstrip"] or not re.fullmatch(" *[!-~]*", token["content"]) for token in added):
        return WHOLE
    if first["type"] == "ByteLevel" and not later and kinds <= {"NFC", "Lowercase"}:
        return AFTER_VISIBLE if first["use_regex"] and not first["add_prefix_space"] else WHOLE
    if (
        first["type"] not in ("BertPreTokenizer", "WhitespaceSplit")
        or not kinds <= LOCAL_NORMALIZERS
        or any(step["type"] != "Metaspace" or step["prepend_scheme"] == "first" for step in later)
        or any(" " in token["content"] for token in added)
    ):
        return WHOLE
    spaces_chinese = any(step.get("handle_chinese_chars") for step in normalizers)
    is_bert = first["type"] == "BertPreTokenizer" and spaces_chinese and kinds <= {"NFC", "BertNormalizer"}
    return LIKE_BERT if is_bert and not added else SPACED


def _steps(step: dict[str, Any] | None, inner: str) -> list[dict[str, Any]]:
    return [] if step is None else step.get(inner, [step])
