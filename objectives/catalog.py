"""The shipped objectives, by the names that studies and the command line use."""

from isoflop.objectives.base import Objective
from isoflop.objectives.mlm import MaskedLM
from isoflop.objectives.rtd import ReplacedTokenDetection

OBJECTIVES: dict[str, type[Objective]] = {
    "mlm": MaskedLM,
    "rtd": ReplacedTokenDetection,
}
