"""What each of Transformers' tokenizer classes does around a vocabulary.

Those classes take only the vocabulary from tokenizer.json and build the other steps themselves, at times unlike the
file (Flan-T5, SmolLM2). Equal ids therefore need the same steps here.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from tokenizers import Tokenizer, decoders, normalizers, pre_tokenizers, processors

Settings = Mapping[str, Any]  # tokenizer_config.json, and SentencePiece's normalisation table as "character_map"
STEP_SETTINGS = (
    "do_lower_case",
    "strip_accents",
    "keep_accents",
    "tokenize_chinese_chars",
    "add_prefix_space",
    "legacy",
    "extra_ids",
)


@dataclass(frozen=True)
class Family:
    name: str  # of the class in Transformers
    model: str  # the kind of vocabulary it takes
    tokens: Mapping[str, str]  # its special tokens, unless the settings name others
    assemble: Callable[[Tokenizer, Settings], None]


def sentinel(number: int) -> str:
    return f"<extra_id_{number}>"


def set_template(backend: Tokenizer, settings: Settings, single: str, pair: str) -> None:
    """Frames texts by templates in which `{sep_token}` and the like stand for the settings' tokens."""
    tokens = {token for role, token in settings.items() if f"{{{role}}}" in pair}
    backend.post_processor = processors.TemplateProcessing(
        single=single.format_map(settings),
        pair=pair.format_map(settings),
        special_tokens=[(token, backend.token_to_id(token)) for token in sorted(tokens)],
    )


def set_bert_template(backend: Tokenizer, settings: Settings) -> None:
    set_template(backend, settings, "{cls_token} $A {sep_token}", "{cls_token} $A {sep_token} $B:1 {sep_token}:1")


def set_sentencepiece_steps(backend: Tokenizer, settings: Settings, *first: normalizers.Normalizer) -> None:
    table = [normalizers.Precompiled(settings["character_map"])] if settings.get("character_map") else []
    scheme = "always" if settings.get("add_prefix_space", True) else "never"
    backend.normalizer = normalizers.Sequence([*first, *table])
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(prepend_scheme=scheme)]
    )
    backend.decoder = decoders.Metaspace(prepend_scheme=scheme)


def byte_fallback_decoder(strip: bool = True) -> decoders.Decoder:
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    return decoders.Sequence([*steps, decoders.Strip(content=" ", left=int(strip))])


def _bert(backend: Tokenizer, settings: Settings) -> None:
    backend.normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
        strip_accents=settings.get("strip_accents"),
        lowercase=settings.get("do_lower_case", True),
    )
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()
    set_bert_template(backend, settings)


def _albert(backend: Tokenizer, settings: Settings) -> None:
    steps: list[normalizers.Normalizer] = [normalizers.Replace("``", '"'), normalizers.Replace("''", '"')]
    if not settings.get("keep_accents", False):
        steps += [normalizers.NFKD(), normalizers.StripAccents()]
    if settings.get("do_lower_case", True):
        steps.append(normalizers.Lowercase())
    set_sentencepiece_steps(backend, settings, *steps)
    set_bert_template(backend, settings)


def _t5(backend: Tokenizer, settings: Settings) -> None:
    set_sentencepiece_steps(backend, {**settings, "add_prefix_space": True})
    set_template(backend, settings, "$A {eos_token}", "$A {eos_token} $B {eos_token}")


def _set_roberta_template(backend: Tokenizer, settings: Settings) -> None:
    single = "{cls_token} $A {sep_token}"
    set_template(backend, settings, single, single + " {sep_token} $B {sep_token}")


def _xlm_roberta(backend: Tokenizer, settings: Settings) -> None:
    set_sentencepiece_steps(backend, settings)
    _set_roberta_template(backend, settings)


def _gpt2(backend: Tokenizer, settings: Settings) -> None:
    backend.normalizer = None
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=settings.get("add_prefix_space", False))
    backend.decoder = decoders.ByteLevel()
    _set_decoder_template(backend, settings)


def _roberta(backend: Tokenizer, settings: Settings) -> None:
    _gpt2(backend, settings)
    _set_roberta_template(backend, settings)


def _llama(backend: Tokenizer, settings: Settings) -> None:
    adds_space = settings.get("add_prefix_space", True)
    scheme = "never" if not adds_space else "always" if settings.get("legacy", False) else "first"
    backend.normalizer = None
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    backend.decoder = byte_fallback_decoder(strip=adds_space)
    _set_decoder_template(backend, settings)


def _set_decoder_template(backend: Tokenizer, settings: Settings) -> None:
    if backend.post_processor is None:  # the one in tokenizer.json wins
        single = "{bos_token} " * settings.get("add_bos_token", False) + "$A"
        single += " {eos_token}" * settings.get("add_eos_token", False)
        second = " ".join(f"{part}:1" for part in single.replace("$A", "$B").split())
        set_template(backend, settings, single, f"{single} {second}")


def _tokens(**roles: str) -> dict[str, str]:
    return {f"{role}_token": token for role, token in roles.items()}


BERT_TOKENS = _tokens(pad="[PAD]", unk="[UNK]", cls="[CLS]", sep="[SEP]", mask="[MASK]")
ROBERTA_TOKENS = _tokens(pad="<pad>", unk="<unk>", cls="<s>", bos="<s>", sep="</s>", eos="</s>", mask="<mask>")
ALBERT_TOKENS = BERT_TOKENS | _tokens(pad="<pad>", unk="<unk>", bos="[CLS]", eos="[SEP]")
GPT2_TOKENS = _tokens(unk="<|endoftext|>", bos="<|endoftext|>", eos="<|endoftext|>")

# Keyed by the class's name in lower case and without "Tokenizer", which is also the model type that defaults to it.
FAMILIES = {
    "bert": Family("BertTokenizer", "WordPiece", BERT_TOKENS, _bert),
    "albert": Family("AlbertTokenizer", "Unigram", ALBERT_TOKENS, _albert),
    "t5": Family("T5Tokenizer", "Unigram", _tokens(pad="<pad>", unk="<unk>", eos="</s>"), _t5),
    "xlmroberta": Family("XLMRobertaTokenizer", "Unigram", ROBERTA_TOKENS, _xlm_roberta),
    "roberta": Family("RobertaTokenizer", "BPE", ROBERTA_TOKENS, _roberta),
    "gpt2": Family("GPT2Tokenizer", "BPE", GPT2_TOKENS, _gpt2),
    "llama": Family("LlamaTokenizer", "BPE", _tokens(unk="<unk>", bos="<s>", eos="</s>"), _llama),
}
ALIASES = {"distilbert": "bert", "electra": "bert", "mt5": "t5", "bart": "roberta"}
