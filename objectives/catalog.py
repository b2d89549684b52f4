"""The shipped objectives, by the names that studies and the command line use."""

from isoflop.objectives.all_tokens_mlm import AllTokensMLM
from isoflop.objectives.base import Objective
from isoflop.objectives.causal_lm import CausalLM
from isoflop.objectives.distillation import Distillation
from isoflop.objectives.electra_15 import Electra15
from isoflop.objectives.mlm import MaskedLM
from isoflop.objectives.replace_mlm import ReplaceMLM
from isoflop.objectives.rtd import ReplacedTokenDetection
from isoflop.objectives.sentence_pair import NextSentencePrediction, SentenceOrderPrediction
from isoflop.objectives.span_corruption import SpanCorruption

OBJECTIVES: dict[str, type[Objective]] = {
    "mlm": MaskedLM,
    "mlm_nsp": NextSentencePrediction,
    "mlm_sop": SentenceOrderPrediction,
    "rtd": ReplacedTokenDetection,
    "electra_15": Electra15,
    "replace_mlm": ReplaceMLM,
    "all_tokens_mlm": AllTokensMLM,
    "distillation": Distillation,
    "span_corruption": SpanCorruption,
    "causal_lm": CausalLM,
}
