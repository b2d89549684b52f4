"""Does BERT's next-sentence prediction help? MLM with and without it.

    isoflop run next_sentence --corpus corpus/ --out runs/next_sentence

The arms differ in their examples too: running text without it, and pairs of texts with it.
"""

from ml_collections import ConfigDict

from isoflop.studies.definition import arm
from isoflop.studies.sizes import sized


def get_config(size: str = "cpu") -> ConfigDict:
    config = sized(size)
    config.convention = "matmul"  # the paper's formula has no term for the pair's head
    config.arms = {"mlm": arm("mlm"), "mlm_nsp": arm("mlm_nsp")}
    return config
