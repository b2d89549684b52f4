"""BERT and its near relatives: RoBERTa, XLM-RoBERTa, DistilBERT, ELECTRA and ALBERT."""

from dataclasses import replace

from isoflop.data.special_tokens import SpecialTokens
from isoflop.hub.family import Family, ModelClass, Record, Table, Unsupported, within
from isoflop.models.config import ModelConfig

SETTINGS = {
    "vocab_size": "vocabulary_size",
    "max_position_embeddings": "max_length",
    "num_hidden_layers": "layers",
    "hidden_size": "width",
    "intermediate_size": "feed_forward_width",
    "num_attention_heads": "heads",
    "type_vocab_size": "segments",
    "layer_norm_eps": "norm_epsilon",
    "hidden_act": "activation",
    "hidden_dropout_prob": "dropout",
    "attention_probs_dropout_prob": "attention_dropout",
    "tie_word_embeddings": "tied_output",
}
FIXED = {"position_embedding_type": "absolute"}
EMBEDDINGS = {
    "embeddings/words": "embeddings.word_embeddings.weight",
    "embeddings/positions": "embeddings.position_embeddings.weight",
    "embeddings/segments": "embeddings.token_type_embeddings.weight",
    "embeddings/norm": "embeddings.LayerNorm",
}
BLOCK = {
    "attention/query": "attention.self.query",
    "attention/key": "attention.self.key",
    "attention/value": "attention.self.value",
    "attention/output": "attention.output.dense",
    "attention_norm": "attention.output.LayerNorm",
    "feed_forward/up": "intermediate.dense",
    "feed_forward/down": "output.dense",
    "feed_forward_norm": "output.LayerNorm",
}
BACKBONE = EMBEDDINGS | within("encoder/blocks", "encoder.layer.{layer}.", BLOCK)
EXACT_GELU = {"activation": "gelu"}  # in heads that pay no heed to `hidden_act`


def vocabulary_head(dense: str, norm: str, output: str) -> dict[str, str]:
    rows = {"transform/dense": dense, "transform/norm": norm, "output": output, "bias": f"{output}.bias"}
    return within("vocabulary_head", "", rows)


def _task_classes(pooler: str, classifier: str) -> tuple[ModelClass, ...]:
    return (
        ModelClass("ForSequenceClassification", {"pooler/dense": pooler, "classifier/output": classifier}),
        ModelClass("ForTokenClassification", {"tagger/output": "classifier"}),
        ModelClass("ForQuestionAnswering", {"span_head/output": "qa_outputs"}),
    )


def _bare_classes(pooler: Table) -> tuple[ModelClass, ...]:
    return ModelClass("Model", pooler), ModelClass("Model")


def _read_segments(record: Record, config: ModelConfig) -> Record:
    if not config.segments:  # these classes always look a segment up
        raise Unsupported("type_vocab_size", 0)
    return {}


BERT_POOLER = {"pooler/dense": "bert.pooler.dense"}
BERT_PAIRS = BERT_POOLER | {"pair_head/output": "cls.seq_relationship"}
BERT_WORDS = vocabulary_head(
    "cls.predictions.transform.dense", "cls.predictions.transform.LayerNorm", "cls.predictions.decoder"
)
BERT = Family(
    model_type="bert",
    name="Bert",
    prefix="bert.",
    defaults=ModelConfig(),
    settings=SETTINGS,
    fixed=FIXED,
    read=_read_segments,
    backbone=BACKBONE,
    classes=(
        *_task_classes("bert.pooler.dense", "classifier"),
        ModelClass("ForPreTraining", BERT_WORDS | BERT_PAIRS),
        ModelClass("ForMaskedLM", BERT_WORDS),
        ModelClass("ForNextSentencePrediction", BERT_PAIRS),
        *_bare_classes(BERT_POOLER),
    ),
    copies={"cls.predictions.bias": "cls.predictions.decoder.bias"},
)


def _read_roberta(record: Record, config: ModelConfig) -> Record:
    """Positions are counted from just after the padding token's id."""
    pad = record.get("pad_token_id", 1)
    if not isinstance(pad, int):
        raise Unsupported("pad_token_id", pad)
    return _read_segments(record, config) | {"position_offset": pad + 1, "max_length": config.max_length - pad - 1}


def _write_roberta(config: ModelConfig, special: SpecialTokens) -> Record:
    return {"max_position_embeddings": special.pad + 1 + config.max_length}


ROBERTA = Family(
    model_type="roberta",
    name="Roberta",
    prefix="roberta.",
    defaults=ModelConfig(vocabulary_size=50265, position_offset=2),
    settings=SETTINGS,
    fixed=FIXED,
    read=_read_roberta,
    write=_write_roberta,
    backbone=BACKBONE,
    classes=(
        *_task_classes("classifier.dense", "classifier.out_proj"),
        ModelClass(
            "ForMaskedLM", vocabulary_head("lm_head.dense", "lm_head.layer_norm", "lm_head.decoder"), EXACT_GELU
        ),
        *_bare_classes({"pooler/dense": "roberta.pooler.dense"}),
    ),
    copies={"lm_head.bias": "lm_head.decoder.bias"},
)
XLM_ROBERTA = replace(ROBERTA, model_type="xlm-roberta", name="XLMRoberta", defaults=ModelConfig(position_offset=2))

DISTILBERT_BLOCK = {
    "attention/query": "attention.q_lin",
    "attention/key": "attention.k_lin",
    "attention/value": "attention.v_lin",
    "attention/output": "attention.out_lin",
    "attention_norm": "sa_layer_norm",
    "feed_forward/up": "ffn.lin1",
    "feed_forward/down": "ffn.lin2",
    "feed_forward_norm": "output_layer_norm",
}
DISTILBERT = Family(
    model_type="distilbert",
    name="DistilBert",
    prefix="distilbert.",
    defaults=ModelConfig(layers=6, segments=0, pooler="relu"),
    settings={
        "vocab_size": "vocabulary_size",
        "max_position_embeddings": "max_length",
        "n_layers": "layers",
        "dim": "width",
        "hidden_dim": "feed_forward_width",
        "n_heads": "heads",
        "activation": "activation",
        "dropout": "dropout",
        "attention_dropout": "attention_dropout",
        "tie_word_embeddings": "tied_output",
    },
    backbone=EMBEDDINGS | within("encoder/blocks", "transformer.layer.{layer}.", DISTILBERT_BLOCK),
    classes=(
        *_task_classes("pre_classifier", "classifier"),
        ModelClass("ForMaskedLM", vocabulary_head("vocab_transform", "vocab_layer_norm", "vocab_projector")),
        ModelClass("Model"),
    ),
)

ELECTRA_VERDICTS = within(
    "discriminator_head", "discriminator_predictions.", {"dense": "dense", "output": "dense_prediction"}
)
ELECTRA_WORDS = vocabulary_head("generator_predictions.dense", "generator_predictions.LayerNorm", "generator_lm_head")
ELECTRA = Family(
    model_type="electra",
    name="Electra",
    prefix="electra.",
    defaults=ModelConfig(width=256, feed_forward_width=1024, heads=4, embedding_width=128, pooler="gelu"),
    settings=SETTINGS | {"embedding_size": "embedding_width"},
    fixed=FIXED,
    read=_read_segments,
    backbone=BACKBONE | {"encoder/projection": "embeddings_project"},
    classes=(
        *_task_classes("classifier.dense", "classifier.out_proj"),
        ModelClass("ForPreTraining", ELECTRA_VERDICTS),
        ModelClass("ForMaskedLM", ELECTRA_WORDS, EXACT_GELU),
        ModelClass("Model"),
    ),
)


def _read_albert(record: Record, config: ModelConfig) -> Record:
    """Layers share their weights within a group. With a group for each layer, nothing is shared."""
    groups = record.get("num_hidden_groups", 1)
    if groups not in (1, config.layers):
        raise Unsupported("num_hidden_groups", groups)
    if config.table_width == config.width:  # ALBERT projects its embeddings even then, and isoflop does not
        raise Unsupported("embedding_size", config.table_width)
    return _read_segments(record, config) | {"shared_block": groups == 1}


ALBERT_BLOCK = {
    "attention/query": "attention.query",
    "attention/key": "attention.key",
    "attention/value": "attention.value",
    "attention/output": "attention.dense",
    "attention_norm": "attention.LayerNorm",
    "feed_forward/up": "ffn",
    "feed_forward/down": "ffn_output",
    "feed_forward_norm": "full_layer_layer_norm",
}
ALBERT_POOLER = {"pooler/dense": "albert.pooler"}
ALBERT_WORDS = vocabulary_head("predictions.dense", "predictions.LayerNorm", "predictions.decoder")
ALBERT = Family(
    model_type="albert",
    name="Albert",
    prefix="albert.",
    defaults=ModelConfig(
        vocabulary_size=30000,
        width=4096,
        feed_forward_width=16384,
        heads=64,
        embedding_width=128,
        shared_block=True,
        activation="gelu_tanh",
        dropout=0.0,
        attention_dropout=0.0,
    ),
    settings=ELECTRA.settings,
    fixed=FIXED | {"inner_group_num": 1},
    read=_read_albert,
    write=lambda config, special: {"num_hidden_groups": 1 if config.shared_block else config.layers},
    backbone={
        **EMBEDDINGS,
        "encoder/projection": "encoder.embedding_hidden_mapping_in",
        **within("encoder/blocks", "encoder.albert_layer_groups.{layer}.albert_layers.0.", ALBERT_BLOCK),
    },
    classes=(
        *_task_classes("albert.pooler", "classifier"),
        ModelClass("ForPreTraining", ALBERT_WORDS | ALBERT_POOLER | {"pair_head/output": "sop_classifier.classifier"}),
        ModelClass("ForMaskedLM", ALBERT_WORDS),
        *_bare_classes(ALBERT_POOLER),
    ),
    copies={"predictions.bias": "predictions.decoder.bias"},
)
