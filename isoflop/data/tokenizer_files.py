"""Reads tokenizer files as Transformers reads them, and refuses those that it cannot match."""

import base64
import json
import logging
import re
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, models

from isoflop.data.sentencepiece_models import SentencePieceModel, build_model
from isoflop.data.tokenizer_families import (
    ALIASES,
    BERT_TOKENS,
    FAMILIES,
    GPT2_TOKENS,
    ROBERTA_TOKENS,
    STEP_SETTINGS,
    sentinel,
)
from isoflop.errors import UserError

logger = logging.getLogger(__name__)

Settings = dict[str, Any]

ROLES = ("pad_token", "unk_token", "cls_token", "sep_token", "bos_token", "eos_token", "mask_token")
VOCABULARIES = (
    "tokenizer.json",
    "vocab.txt",
    "spiece.model",
    "sentencepiece.bpe.model",
    "tokenizer.model",
    "vocab.json",
)
PATTERNS = (
    *VOCABULARIES,
    "merges.txt",
    "config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "generation_config.json",
)
KEPT_SETTINGS = (*STEP_SETTINGS, "chat_template", "model_max_length", "clean_up_tokenization_spaces", "end_ids")
AS_WRITTEN = ("pretrained", "tokenizersbackend", "modernbert")  # classes and model types that obey tokenizer.json
FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


class Unsupported(Exception):
    """Why a sound tokenizer cannot be matched."""


def read_tokenizer(path: Path, name: str) -> tuple[Tokenizer, Settings]:
    """The tokenizer in a folder or vocabulary file, and the settings to keep with it. Messages call it `name`."""
    file = path if path.is_file() else next((path / file for file in VOCABULARIES if (path / file).is_file()), None)
    if file is None:
        raise UserError(f"{name} holds no tokenizer: it has none of {', '.join(VOCABULARIES)}.")
    try:
        return _read(file)
    except Unsupported as error:
        raise UserError(
            f"isoflop cannot give the same ids as Transformers for the tokenizer {name}: {error}. "
            "Choose another, or train one with `isoflop tokenizer`."
        ) from error
    except Exception as error:  # `tokenizers` reports a bad file with a bare Exception
        raise UserError(f"{file}, or a settings file beside it, is damaged or not a tokenizer: {error}") from error


def from_description(description: Settings) -> Tokenizer:
    """Builds what a tokenizer.json describes."""
    backend = Tokenizer.from_str(json.dumps(description))
    if isinstance(backend.model, models.Unigram):
        # The library's JSON reader can move a score's last digit, and then ties ("a" "aa", or "aa" "a") fall otherwise.
        model = description["model"]
        pieces = [(piece, score) for piece, score in model["vocab"]]
        backend.model = models.Unigram(pieces, model["unk_id"], model.get("byte_fallback", False))
    return backend


def _read(file: Path) -> tuple[Tokenizer, Settings]:
    settings = _read_settings(file.parent)
    family = _declared_family(settings)
    if file.suffix.lower() == ".txt":
        backend, family = _read_word_list(file, settings), family or "bert"
    elif file.suffix.lower() == ".model":
        backend, family = _read_sentencepiece(file, settings, family)
    elif file.name == "vocab.json":
        backend = Tokenizer(models.BPE.from_file(str(file), str(file.with_name("merges.txt"))))
        family = family or ("roberta" if backend.token_to_id("<mask>") is not None else "gpt2")
    else:
        backend, family = _read_description(file, settings, family)

    kind = type(backend.model).__name__
    if family and FAMILIES[family].model != kind:
        raise Unsupported(f"its class takes a {FAMILIES[family].model} vocabulary, and {file.name} holds {kind}")
    defaults = FAMILIES[family].tokens if family else {} if "tokenizer_class" in settings else _usual_tokens(backend)
    settings = {**defaults, **settings}
    _add_tokens(backend, settings)
    roles = {role: _content(settings[role]) for role in ROLES if role in settings}
    if "sep_token" not in roles and "eos_token" not in roles:
        raise Unsupported("no tokenizer_config.json names its `eos_token` or `sep_token`")
    kept = {key: settings[key] for key in KEPT_SETTINGS if key in settings}
    if family:
        FAMILIES[family].assemble(backend, settings | roles)
        kept["tokenizer_class"] = FAMILIES[family].name
    return backend, roles | kept


def _read_settings(folder: Path) -> Settings:
    def read(name: str) -> Settings:
        return json.loads((folder / name).read_bytes()) if (folder / name).is_file() else {}

    model = read("config.json")
    settings = {key: model.get(key) for key in ("model_type", "tokenizer_class")} | read("tokenizer_config.json")
    if "added_tokens_decoder" not in settings:  # which replaced these two files
        settings |= read("special_tokens_map.json")
        settings["added_tokens"] = read("added_tokens.json")
    if (template := folder / "chat_template.jinja").is_file():
        settings["chat_template"] = template.read_text(encoding="utf-8-sig")
    ends = read("generation_config.json").get("eos_token_id", model.get("eos_token_id"))
    settings["end_ids"] = [ends] if isinstance(ends, int) else ends
    return {key: value for key, value in settings.items() if value is not None}


def _is_bare(settings: Settings) -> bool:
    """Transformers cannot load such files at all, so its defaults need not be followed."""
    return "model_type" not in settings and "tokenizer_class" not in settings


def _declared_family(settings: Settings) -> str | None:
    """A key of FAMILIES, or None where the vocabulary file alone decides."""
    if "auto_map" in settings:
        raise Unsupported("it needs code from its repository, which isoflop never runs")
    declared = settings.get("tokenizer_class") or settings.get("model_type") or AS_WRITTEN[0]
    family = re.sub(r"Tokenizer(Fast)?$|-", "", declared).lower()
    family = ALIASES.get(family, family)
    if family not in (*FAMILIES, *AS_WRITTEN):
        raise Unsupported(f"'{declared}' is not among the supported kinds ({', '.join([*FAMILIES, *ALIASES])})")
    return family if family in FAMILIES else None


def _read_description(file: Path, settings: Settings, family: str | None) -> tuple[Tokenizer, str | None]:
    text = file.read_text(encoding="utf-8-sig")
    backend = from_description(json.loads(text))
    if table := re.search(r'"precompiled_charsmap":\s*("[^"]*")', text):
        settings["character_map"] = base64.b64decode(json.loads(table[1]))
    if family == "llama" and backend.token_to_id("Ġ") is not None and backend.token_to_id("▁") is None:
        family = None  # Llama 3's byte-level vocabulary, which the class for Llama 2 does not fit
    return backend, family


def _read_word_list(file: Path, settings: Settings) -> Tokenizer:
    pieces = file.read_text(encoding="utf-8-sig").removesuffix("\n").split("\n")
    unknown = _content(settings.get("unk_token", BERT_TOKENS["unk_token"]))
    if unknown not in pieces:
        raise ValueError(f"a WordPiece vocabulary has one piece on each line, and {unknown} among them")
    is_cased = any(re.fullmatch("[A-Z][a-z]+", piece) for piece in pieces)
    if _is_bare(settings):
        settings.setdefault("do_lower_case", not is_cased)
    elif is_cased and "do_lower_case" not in settings:
        logger.warning(f"{file} is cased, but text is lower-cased as in Transformers: `do_lower_case` is not set.")
    return Tokenizer(models.WordPiece({piece: index for index, piece in enumerate(pieces)}, unk_token=unknown))


def _read_sentencepiece(file: Path, settings: Settings, family: str | None) -> tuple[Tokenizer, str]:
    model = SentencePieceModel(file.read_bytes())
    family = family or _sentencepiece_family(model, file)
    pieces = model.pieces
    special = model.control
    if family == "xlmroberta":  # fairseq put its own tokens around SentencePiece's
        pieces = [*((token, 0.0) for token in ("<s>", "<pad>", "</s>", "<unk>")), *pieces[3:], ("<mask>", 0.0)]
    elif family == "t5":
        sentinels = [sentinel(number) for number in reversed(range(settings.get("extra_ids", 100)))]
        pieces = [*pieces, *((token, 0.0) for token in sentinels)]
        special = [*special, *sentinels]
    elif family == "llama":
        settings.setdefault("add_bos_token", _is_bare(settings))
    if model.kind not in ("Unigram", "BPE"):
        raise Unsupported(f"it is a {model.kind} model")
    settings["character_map"] = model.character_map
    backend = Tokenizer(build_model(model.kind, pieces, "<unk>", special, byte_fallback=family == "llama"))
    backend.add_special_tokens(special)
    if family == "llama":
        backend.add_tokens([AddedToken(piece, normalized=False) for piece in model.user_defined])
    return backend, family


def _sentencepiece_family(model: SentencePieceModel, file: Path) -> str:
    """A bare model does not say how texts are framed, but each family lays out its first pieces in its own way."""
    first = [piece for piece, _ in model.pieces[:3]]
    if first == ["<pad>", "</s>", "<unk>"]:
        return "t5"
    if first == ["<pad>", "<unk>", "[CLS]"]:
        return "albert"
    if first == ["<unk>", "<s>", "</s>"] and model.kind == "BPE" and model.byte_fallback:
        return "llama"
    if first == ["<unk>", "<s>", "</s>"] and file.name == "sentencepiece.bpe.model":
        return "xlmroberta"
    raise Unsupported("its pieces are not laid out like T5's, ALBERT's, XLM-RoBERTa's or Llama's")


def _usual_tokens(backend: Tokenizer) -> dict[str, str]:
    """The roles in a tokenizer.json that has no settings beside it, going by the tokens' names."""
    special = {token.content for token in backend.get_added_tokens_decoder().values() if token.special}
    usual = [*GPT2_TOKENS.items(), *ROBERTA_TOKENS.items(), *BERT_TOKENS.items()]
    return {role: token for role, token in usual if token in special}


def _add_tokens(backend: Tokenizer, settings: Settings) -> None:
    """Adds the tokens that the settings list, which are matched before the vocabulary sees the text."""
    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens", [])
    special = [settings[role] for role in ROLES if role in settings]
    special += extra.values() if isinstance(extra, dict) else extra
    names = {_content(token) for token in special}
    listed = {int(index): token for index, token in settings.get("added_tokens_decoder", {}).items()}
    for content, index in settings.get("added_tokens", {}).items():
        if index not in backend.get_added_tokens_decoder():
            listed[index] = {"content": content, "special": content in names, "normalized": content not in names}
    for index, token in sorted(listed.items()):
        backend.add_tokens([_added_token(token)])
        if backend.token_to_id(token["content"]) != index:
            raise Unsupported(f"its settings give {token['content']} the id {index}, and its vocabulary does not")
    present = {token.content for token in backend.get_added_tokens_decoder().values()}
    backend.add_special_tokens([_added_token(token) for token in special if _content(token) not in present])


def _added_token(token: str | Settings) -> AddedToken:
    if isinstance(token, str):
        return AddedToken(token, special=True, normalized=False)
    return AddedToken(token["content"], **{flag: token[flag] for flag in FLAGS if flag in token})


def _content(token: str | Settings) -> str:
    return token if isinstance(token, str) else token["content"]
