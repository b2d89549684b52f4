"""Masked language modelling against ELECTRA's replaced-token detection, at equal compute: the paper's Figure 1.

    isoflop run mlm_vs_electra --corpus corpus/ --out runs/comparison size=small

`small`, `base` and `large` are the paper's models, recipes, budgets and way of counting them. `cpu` is the modern
recipe with few-shot fine-tuning, and `gpu` the same at the small model's size.
"""

from ml_collections import ConfigDict

from isoflop.studies.definition import arm
from isoflop.studies.sizes import bert, sized


def get_config(size: str = "cpu") -> ConfigDict:
    config = sized(size, ladder=True)
    config.arms = {"mlm": bert(size), "rtd": arm("rtd")}
    return config
