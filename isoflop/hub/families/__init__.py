"""The model types that isoflop reads and writes."""

from isoflop.hub.families.bert import ALBERT, BERT, DISTILBERT, ELECTRA, ROBERTA, XLM_ROBERTA
from isoflop.hub.families.llama import LLAMA
from isoflop.hub.families.modernbert import MODERNBERT
from isoflop.hub.families.t5 import MT5, T5

# Where two can express a model equally well, it is exported as the earlier.
FAMILIES = {
    family.model_type: family
    for family in (BERT, ROBERTA, XLM_ROBERTA, DISTILBERT, ELECTRA, ALBERT, MODERNBERT, T5, MT5, LLAMA)
}
