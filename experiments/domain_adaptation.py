"""Does more pre-training on a domain's text help on its tasks? BioBERT and ClinicalBERT were made this way.

    isoflop run domain_adaptation --corpus abstracts/ --tasks medical_tasks/ --out runs/bio

The control is the published model as it is. `model=` takes any other masked language model.
"""

from ml_collections import ConfigDict

from isoflop.studies.definition import arm, study


def get_config() -> ConfigDict:
    config = study(model="google-bert/bert-base-uncased")
    config.budgets = [1e16, 4e16]
    config.arms = {"adapted": arm("mlm")}
    return config
