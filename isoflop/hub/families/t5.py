"""T5 1.0 and 1.1, which Flan-T5 shares its classes with, and mT5."""

from dataclasses import replace

from isoflop.data.special_tokens import SpecialTokens
from isoflop.hub.family import Family, ModelClass, Record, our_word, their_word, within
from isoflop.models.config import ModelConfig
from isoflop.models.presets import t5, t5_1_1


def _read_mt5(record: Record, config: ModelConfig) -> Record:
    values: Record = {"attention_dropout": config.dropout}
    if kind := record.get("feed_forward_proj"):
        activation = "gelu_new" if kind == "gated-gelu" else kind.removeprefix("gated-")
        values["activation"] = our_word("activation", "feed_forward_proj", record.get("dense_act_fn", activation))
        values["gated"] = kind.startswith("gated-")
    return values


def _read_t5(record: Record, config: ModelConfig) -> Record:
    # Before Transformers 5 the output was scaled if it was tied, and there was no key to say otherwise.
    return _read_mt5(record, config) | {"scale_output": record.get("scale_decoder_outputs", config.tied_output)}


def _write(config: ModelConfig, special: SpecialTokens) -> Record:
    activation = their_word("activation", config.activation)
    return {
        "feed_forward_proj": "gated-" * config.gated + activation,
        "dense_act_fn": activation,  # since "gated-gelu" alone means the approximate GELU
        "scale_decoder_outputs": config.scale_output,
        "is_encoder_decoder": True,
        "pad_token_id": special.pad,
        "decoder_start_token_id": special.pad,
    }


def _attention(ours: str, index: int, theirs: str) -> dict[str, str]:
    matrices = within(ours, f"{index}.{theirs}.", {"query": "q", "key": "k", "value": "v", "output": "o"})
    return {f"{ours}_norm": f"{index}.layer_norm", **matrices}


def _stack(name: str, gated: bool) -> dict[str, str]:
    block, last = _attention("attention", 0, "SelfAttention"), 1
    if name == "decoder":
        block, last = block | _attention("cross_attention", 1, "EncDecAttention"), 2
    matrices = {"gate": "wi_0", "up": "wi_1" if gated else "wi", "down": "wo"}
    block |= {"feed_forward_norm": f"{last}.layer_norm"} | within("feed_forward", f"{last}.DenseReluDense.", matrices)
    return {
        f"{name}/relative_bias/table": f"{name}.block.0.layer.0.SelfAttention.relative_attention_bias.weight",
        **within(f"{name}/blocks", f"{name}.block.{{layer}}.layer.", block),
        f"{name}/final_norm": f"{name}.final_layer_norm",
    }


CLASSIFIER = {"pooler/dense": "classification_head.dense", "classifier/output": "classification_head.out_proj"}
T5 = Family(
    model_type="t5",
    name="T5",
    prefix="",
    defaults=t5(6, 512, 2048, 8),
    settings={
        "vocab_size": "vocabulary_size",
        "n_positions": "max_length",
        "num_layers": "layers",
        "num_decoder_layers": "decoder_layers",
        "d_model": "width",
        "d_ff": "feed_forward_width",
        "num_heads": "heads",
        "d_kv": "head_width",
        "relative_attention_num_buckets": "relative_buckets",
        "relative_attention_max_distance": "relative_distance",
        "layer_norm_epsilon": "norm_epsilon",
        "dropout_rate": "dropout",
        "tie_word_embeddings": "tied_output",
    },
    read=_read_t5,
    write=_write,
    backbone={"embeddings/words": "shared.weight"} | _stack("encoder", gated=False) | _stack("decoder", gated=False),
    when_gated=_stack("encoder", gated=True) | _stack("decoder", gated=True),
    classes=(
        ModelClass("ForSequenceClassification", CLASSIFIER, prefix="transformer."),
        ModelClass("ForTokenClassification", {"tagger/output": "classifier"}, prefix="transformer."),
        ModelClass("ForQuestionAnswering", {"span_head/output": "qa_outputs"}),
        ModelClass("ForConditionalGeneration", {"vocabulary_head/output": "lm_head"}),
        ModelClass("Model"),
    ),
    copies={"encoder.embed_tokens.weight": "shared.weight", "decoder.embed_tokens.weight": "shared.weight"},
)
MT5 = replace(
    T5,
    model_type="mt5",
    name="MT5",
    defaults=replace(t5_1_1(8, 512, 1024, 6), vocabulary_size=250112, tied_output=True),
    read=_read_mt5,
)
