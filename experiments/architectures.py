"""BERT, T5 and Llama at equal compute: an encoder, an encoder-decoder and a decoder, each with its usual objective.

    isoflop run architectures --corpus corpus/ --out runs/architectures size=gpu

The arms share the corpus, the vocabulary, the width, the batch and the optimiser. T5's two stacks together hold about
as many weights as the one stack of the others.
"""

from ml_collections import ConfigDict

from isoflop.errors import unknown
from isoflop.objectives.mlm import MaskedLM
from isoflop.studies.definition import arm, study
from isoflop.studies.sizes import FEW_SHOT

BUDGETS = {"cpu": [2e12, 8e12], "gpu": [4e15, 1.6e16, 6.4e16]}


def get_config(size: str = "cpu") -> ConfigDict:
    if size not in BUDGETS:
        raise unknown("size", size, BUDGETS)
    config = study(model="modern-tiny", tasks=["glue"])
    config.budgets = BUDGETS[size]
    presets: list[dict[str, object]] = [{"model": name} for name in ("modern-tiny", "t5-tiny", "llama-tiny")]
    bert, t5, llama = presets
    # The searched recipe of `modern-tiny` would favour BERT, so it gets the others' optimiser and its paper's masking.
    shared = {"optimizer.learning_rate": 4e-3, "optimizer.muon_ratio": 2.5, "optimizer.weight_decay": 0.01}
    config.overrides = shared
    if size == "cpu":
        config.finetune = dict(FEW_SHOT)
    else:
        shape = {"model.width": 512, "model.heads": 8, "model.vocabulary_size": 16384}
        config.overrides = shared | shape | {"batch": 128, "length": 128, "optimizer.learning_rate": 1.5e-3}
        config.finetune_seeds = [0, 1, 2]
        bert |= {"model.layers": 12, "model.feed_forward_width": 1024}
        t5 |= {"model.layers": 5, "model.feed_forward_width": 1536}
        llama |= {"model.layers": 12, "model.feed_forward_width": 1280, "model.key_value_heads": 4}
    config.arms = {"bert": arm(MaskedLM(), bert), "t5": arm("span_corruption", t5), "llama": arm("causal_lm", llama)}
    return config
