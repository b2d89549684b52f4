"""Masked language modelling against ELECTRA's replaced-token detection, at equal compute.

    isoflop run mlm_vs_electra --corpus corpus/ --out runs/comparison size=small

`small`, `base` and `large` are the paper's models, recipes, budgets and way of counting them. `cpu` is the modern
recipe with few-shot fine-tuning, and `gpu` the same at the small model's size.
"""

from ml_collections import ConfigDict

from isoflop.errors import unknown
from isoflop.studies.definition import arm, study

SIZES = {
    "cpu": ("modern-tiny", [2e12, 8e12]),
    "gpu": ("modern-small", [1e15, 4e15, 1.6e16]),
    "small": ("electra-small", [8.9e16, 1.8e17, 3.6e17, 7.1e17, 1.4e18]),
    "base": ("electra-base", [6.4e19]),
    "large": ("electra-large", [7.1e20]),
}


def get_config(size: str = "cpu") -> ConfigDict:
    if size not in SIZES:
        raise unknown("size", size, SIZES)
    model, budgets = SIZES[size]
    config = study(model=model, tasks=["glue"])
    config.budgets = budgets
    # ELECTRA-Large masks 25% of its tokens, and the BERT that it was compared with 15%.
    config.arms = {"mlm": arm("mlm", {"objective.mask_rate": 0.15} if size == "large" else {}), "rtd": arm("rtd")}
    if size == "cpu":
        config.finetune = {"batch": 16, "steps": 150, "length": 64, "tagging.max_rows": 300}
        config.finetune["classification.steps"] = 400  # after 150, these models still give every text one label
    elif size == "gpu":
        config.finetune_seeds = [0, 1, 2]
    else:
        config.convention = "electra"
        config.tokenizer.source = "google-bert/bert-base-uncased"
        config.finetune_seeds = list(range(10))
        config.finetune.length = 128 if size == "small" else 512
        config.finetune.both_orders = True
    return config
