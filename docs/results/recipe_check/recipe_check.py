"""The searched recipes, on tasks and seeds that had no part in choosing them."""

from isoflop import arm, study, task


def get_config():
    tagging = task(
        train="ud_english_ewt/en_ewt-ud-train.conllu.gz", dev="ud_english_ewt/en_ewt-ud-test.conllu", name="ewt_test"
    )
    config = study(model="modern-nano", corpus="pretrain/", tasks=[tagging, "wnut17/", "STS-B/", "MRPC/", "SST-2/"])
    config.budgets = [3e12]
    config.arms = {"mlm": arm("mlm"), "rtd": arm("rtd")}
    config.finetune = {"batch": 16, "steps": 400, "length": 64, "ewt_test.steps": 150, "ewt_test.max_rows": 300}
    config.overrides = {"validations": 1}
    return config
