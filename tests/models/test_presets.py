"""Each preset against Transformers' model for the published config.json, or for the same shape where there is none."""

from dataclasses import replace

import jax
import pytest

from isoflop.errors import UserError
from isoflop.hub.families import FAMILIES
from isoflop.hub.family import read_config, spelled_out
from isoflop.hub.network import WithHeads
from isoflop.models.presets import PRESETS, preset


def sizes(layers, width, feed_forward, heads, vocabulary):
    keys = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "vocab_size")
    return dict(zip(keys, (layers, width, feed_forward, heads, vocabulary), strict=True))


def modern(layers, width, heads, vocabulary, **local):
    settings = {"global_attn_every_n_layers": 1, "global_rope_theta": 1e4, "classifier_pooling": "mean"}
    settings |= {"max_position_embeddings": 512, "pad_token_id": 0} | local
    return "ModernBertForMaskedLM", sizes(layers, width, 2 * width, heads, vocabulary) | settings


def t5(layers, width, feed_forward, heads, head_width=64, **settings):
    shape = {"num_layers": layers, "d_model": width, "d_ff": feed_forward, "num_heads": heads, "d_kv": head_width}
    return "T5ForConditionalGeneration", shape | settings


def llama(shape, key_heads, length, **settings):
    settings |= {"num_key_value_heads": key_heads, "max_position_embeddings": length, "rms_norm_eps": 1e-5}
    return "LlamaForCausalLM", sizes(*shape) | settings


SMALL, BASE, LARGE = (12, 256, 1024, 4), (12, 768, 3072, 12), (24, 1024, 4096, 16)
ROBERTA = {"max_position_embeddings": 514, "type_vocab_size": 1, "layer_norm_eps": 1e-5}
T5_1_1 = {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
SCALING = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
LLAMA_3_1 = {"rope_theta": 500000.0, "rope_scaling": {"rope_type": "llama3", **SCALING}}
PUBLISHED = {
    "bert-small": ("ElectraForMaskedLM", sizes(*SMALL, 30522) | {"embedding_size": 128}),
    "bert-base": ("BertForPreTraining", sizes(*BASE, 30522)),
    "bert-large": ("BertForPreTraining", sizes(*LARGE, 30522)),
    "bert-base-cased": ("BertForPreTraining", sizes(*BASE, 28996)),
    "bert-base-multilingual": ("BertForPreTraining", sizes(*BASE, 119547)),
    "electra-small": ("ElectraForPreTraining", sizes(*SMALL, 30522) | {"embedding_size": 128}),
    "electra-base": ("ElectraForPreTraining", sizes(*BASE, 30522) | {"embedding_size": 768}),
    "electra-large": ("ElectraForPreTraining", sizes(*LARGE, 30522) | {"embedding_size": 1024}),
    "roberta-base": ("RobertaForMaskedLM", sizes(*BASE, 50265) | ROBERTA),
    "roberta-large": ("RobertaForMaskedLM", sizes(*LARGE, 50265) | ROBERTA),
    "xlm-roberta-base": ("XLMRobertaForMaskedLM", sizes(*BASE, 250002) | ROBERTA),
    "distilbert-base": ("DistilBertForMaskedLM", {"n_layers": 6, "dim": 768, "hidden_dim": 3072, "n_heads": 12}),
    "albert-base": ("AlbertForPreTraining", sizes(*BASE, 30000) | {"embedding_size": 128}),
    "modern-nano": modern(3, 64, 4, 4096, global_attn_every_n_layers=3, local_attention=4),
    "modern-micro": modern(2, 96, 3, 2048),
    "modern-tiny": modern(3, 128, 2, 4096),
    "modern-mini": modern(6, 192, 3, 8192),
    "modern-small": modern(12, 256, 4, 16384),
    "modern-base": modern(16, 768, 12, 32768),
    "modern-large": modern(28, 1024, 16, 32768),
    "t5-tiny": t5(2, 128, 384, 2, vocab_size=4096, dropout_rate=0.0),
    "t5-small": t5(6, 512, 2048, 8),
    "t5-base": t5(12, 768, 3072, 12),
    "t5-large": t5(24, 1024, 4096, 16),
    "t5-3b": t5(24, 1024, 16384, 32, 128),
    "t5-11b": t5(24, 1024, 65536, 128, 128),
    "t5-1.1-small": t5(8, 512, 1024, 6, **T5_1_1),
    "t5-1.1-base": t5(12, 768, 2048, 12, **T5_1_1),
    "t5-1.1-large": t5(24, 1024, 2816, 16, **T5_1_1),
    "t5-1.1-3b": t5(24, 2048, 5120, 32, **T5_1_1),
    "t5-1.1-11b": t5(24, 4096, 10240, 64, **T5_1_1),
    "llama-tiny": llama((3, 128, 256, 4, 4096), 2, 4096, tie_word_embeddings=True),
    "llama-135m": llama((30, 576, 1536, 9, 49152), 3, 8192, rope_theta=100000.0, tie_word_embeddings=True),
    "llama-2-7b": llama((32, 4096, 11008, 32, 32000), 32, 4096),
    "llama-2-13b": llama((40, 5120, 13824, 40, 32000), 40, 4096),
    "llama-2-70b": llama((80, 8192, 28672, 64, 32000), 8, 4096),
    "llama-3-8b": llama((32, 4096, 14336, 32, 128256), 8, 8192, rope_theta=500000.0),
    "llama-3-70b": llama((80, 8192, 28672, 64, 128256), 8, 8192, rope_theta=500000.0),
    "llama-3.1-8b": llama((32, 4096, 14336, 32, 128256), 8, 131072, **LLAMA_3_1),
    "llama-3.1-70b": llama((80, 8192, 28672, 64, 128256), 8, 131072, **LLAMA_3_1),
    "llama-3.1-405b": llama((126, 16384, 53248, 128, 128256), 8, 131072, **LLAMA_3_1),
}
CLASSES = {family.name + each.suffix: (family, each) for family in FAMILIES.values() for each in family.classes}


def parameter_count(name):
    _, model_class = CLASSES[PUBLISHED[name][0]]
    return sum(leaf.size for leaf in jax.tree.leaves(WithHeads(preset(name), tuple(model_class.heads)).shapes()))


@pytest.mark.peer
@pytest.mark.parametrize("name", PRESETS)
def test_parameter_count(name):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    class_name, settings = PUBLISHED[name]
    kind = getattr(transformers, class_name)
    with torch.device("meta"):
        peer = kind(kind.config_class(**settings))
        if settings.get("tie_word_embeddings") is False:  # Transformers ties T5 until it loads weights that differ
            peer.lm_head.weight = torch.nn.Parameter(torch.empty(peer.lm_head.weight.shape))
    assert parameter_count(name) == peer.num_parameters()


@pytest.mark.parametrize("name", PRESETS)
def test_settings(name):
    class_name, settings = PUBLISHED[name]
    config = preset(name)
    published = replace(read_config(CLASSES[class_name][0], settings), initializer=config.initializer)
    if name == "bert-small":  # ELECTRA's class, but BERT's pooler
        published = replace(published, pooler="tanh")
    assert spelled_out(config) == spelled_out(published)


def test_a_misspelt_name_gets_the_nearest():
    with pytest.raises(UserError, match="Did you mean 'bert-base'"):
        preset("bert_base")
