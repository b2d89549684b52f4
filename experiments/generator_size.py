"""How wide should ELECTRA's generator be? The paper's Figure 3.

    isoflop run generator_size --corpus corpus/ --out runs/generator_size

The paper's sizes take equal steps, as it did, which gives a wider generator more compute. The others take equal FLOPs.
"""

from ml_collections import ConfigDict

from isoflop.studies.definition import arm
from isoflop.studies.sizes import sized


def get_config(size: str = "cpu") -> ConfigDict:
    config = sized(size, papers_steps=500_000)
    config.arms = {"rtd": arm("rtd")}
    config.sweep = {"objective.generator_width": [0.125, 0.25, 0.5, 1.0]}
    return config
