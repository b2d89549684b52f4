"""What share of the tokens should MLM and RTD corrupt?

    isoflop run mask_rate --corpus corpus/ --out runs/mask_rate

A higher rate needs more logits, so it takes fewer steps.
"""

from ml_collections import ConfigDict

from isoflop.studies.definition import arm
from isoflop.studies.sizes import sized


def get_config(size: str = "cpu") -> ConfigDict:
    config = sized(size)
    config.convention = "matmul"  # the paper's formula charges every rate alike
    config.arms = {"mlm": arm("mlm"), "rtd": arm("rtd")}
    config.sweep = {"objective.mask_rate": [0.15, 0.3, 0.45]}
    return config
