"""Where does ELECTRA's gain come from? The five objectives of the paper's Table 5, which is at `size=base`.

    isoflop run efficiency --corpus corpus/ --out runs/efficiency

`replace_mlm` never shows [MASK]. `all_tokens_mlm` adds a loss at every position, and `electra_15` takes it from RTD.
"""

from ml_collections import ConfigDict

from isoflop.studies.definition import arm
from isoflop.studies.sizes import bert, sized


def get_config(size: str = "cpu") -> ConfigDict:
    config = sized(size)
    config.arms = {"mlm": bert(size)}
    config.arms |= {name: arm(name) for name in ("replace_mlm", "electra_15", "all_tokens_mlm", "rtd")}
    return config
