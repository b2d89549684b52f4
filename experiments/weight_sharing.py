"""What should ELECTRA's two towers share? The paper's section 3.2, which is at `size=base`.

    isoflop run weight_sharing --corpus corpus/ --out runs/weight_sharing

The generator is as large as the discriminator, so that they can share everything.
"""

from ml_collections import ConfigDict

from isoflop.studies.definition import arm
from isoflop.studies.sizes import sized


def get_config(size: str = "cpu") -> ConfigDict:
    config = sized(size, papers_steps=500_000)
    config.arms = {"rtd": arm("rtd", {"objective.generator_width": 1.0, "objective.generator_depth": 1.0})}
    config.sweep = {"objective.sharing": ["none", "embeddings", "all"]}
    return config
