"""The MLM recipe that the search started from, at twice the FLOPs of `recipe_check`, on its tagging test set."""

from isoflop import arm, study, task
from isoflop.objectives.mlm import MaskedLM

START = {"optimizer.learning_rate": 4e-3, "optimizer.muon_ratio": 2.5, "optimizer.weight_decay": 0.01}


def get_config():
    tagging = task(
        train="ud_english_ewt/en_ewt-ud-train.conllu.gz", dev="ud_english_ewt/en_ewt-ud-test.conllu", name="ewt_test"
    )
    config = study(model="modern-tiny", corpus="pretrain/", tasks=[tagging])
    config.budgets = [6e12]
    config.arms = {"mlm": arm(MaskedLM(), START)}
    config.finetune = {"batch": 16, "steps": 150, "length": 64, "max_rows": 300}
    config.tune = {"finetune.learning_rate": [7.5e-4, 1.5e-3, 3e-3, 6e-3]}
    config.overrides = {"validations": 1}
    return config
