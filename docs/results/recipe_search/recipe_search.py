"""The search for the `modern-*` recipe: 30 trials for MLM and 30 for RTD, each an arm.

A trial is an earlier one with a few settings changed. They are judged by part-of-speech accuracy on the dev set of
UD English EWT, with a seed that no other study here uses. `only=mlm-1` runs the trials whose names start so.
"""

import re

from isoflop import arm, study

# The recipe that the search starts from, written out because the preset's own is its outcome.
START = {
    "batch": 32,
    "length": 64,
    "optimizer.learning_rate": 4e-3,
    "optimizer.muon_ratio": 2.5,
    "optimizer.weight_decay": 0.01,
    "objective.mask_rate": 0.15,
    "objective.random_share": 0.1,
    "objective.kept_share": 0.1,
}
START_RTD = {
    "objective.random_share": 0.0,
    "objective.kept_share": 0.15,
    "objective.generator_width": 0.5,
    "objective.discriminator_weight": 50,
}
WSD = {"optimizer.schedule.kind": "wsd", "optimizer.schedule.warmup_steps": 20}


def shape(layers, width, heads):
    return {"model.layers": layers, "model.width": width, "model.feed_forward_width": 2 * width, "model.heads": heads}


def local(reach):
    """Every layer but the first attends only so far to each side."""
    return {"model.global_every": 3, "model.local_reach": reach}


# A trial's number, the trial that it changes, and the changes.
MLM = {
    1: (0, {}),
    2: (1, {"objective.mask_rate": 0.3}),
    3: (2, shape(2, 96, 3)),
    4: (3, local(2)),
    5: (3, {"model.rotary_base": 100}),
    6: (3, {"optimizer.kind": "adamw"}),
    7: (4, {"optimizer.learning_rate": 8e-3}),
    8: (4, {"objective.mask_rate": 0.45}),
    9: (4, {"length": 32, "batch": 64}),
    10: (4, {"model.heads": 6}),
    11: (4, shape(3, 64, 2)),
    12: (4, {"batch": 16}),
    13: (9, {"model.heads": 6, "objective.mask_rate": 0.4}),
    14: (13, {"length": 16, "batch": 128}),
    15: (13, {"optimizer.weight_decay": 0.2, "optimizer.learning_rate": 8e-3}),
    16: (13, {"optimizer.muon_ratio": 1, "optimizer.learning_rate": 8e-3}),
    17: (13, {"objective.random_share": 0.3, "objective.kept_share": 0.05}),
    18: (13, {"model.feed_forward_width": 96}),
    19: (9, {"batch": 32, "optimizer.weight_decay": 0.1}),
    20: (19, shape(3, 64, 4)),
    21: (19, local(1)),
    22: (19, local(4)),
    23: (19, {"objective.whole_words": True}),
    24: (19, shape(3, 96, 3)),
    25: (19, {"optimizer.learning_rate": 8e-3, "optimizer.muon_ratio": 1}),
    26: (25, {"objective.random_share": 0.3, "objective.kept_share": 0.05}),
    27: (26, shape(3, 64, 4)),
    28: (26, {"optimizer.weight_decay": 0.3}),
    29: (26, {"optimizer.learning_rate": 1.6e-2, "optimizer.muon_ratio": 0.5}),
    30: (26, WSD),
}
RTD = {
    1: (0, START_RTD),
    2: (1, {"objective.mask_rate": 0.3, "objective.discriminator_weight": 2}),
    3: (2, shape(2, 96, 3)),
    4: (3, local(2)),
    5: (3, {"model.rotary_base": 100}),
    6: (3, {"objective.sharing": "disentangled"}),
    7: (4, {"optimizer.learning_rate": 8e-3}),
    8: (4, {"objective.sharing": "all", "objective.generator_width": 1}),
    9: (4, {"length": 32, "batch": 64}),
    10: (4, {"objective.discriminator_weight": 8}),
    11: (4, shape(3, 64, 2)),
    12: (4, {"objective.generator_width": 0.25}),
    13: (9, {"objective.discriminator_weight": 0.5}),
    14: (9, {"optimizer.learning_rate": 2.5e-3}),
    15: (9, {"objective.mask_rate": 0.45}),
    16: (9, {"model.heads": 6}),
    17: (9, {"optimizer.weight_decay": 0.2}),
    18: (9, {"optimizer.muon_ratio": 1}),
    19: (17, {"objective.discriminator_weight": 0.5}),
    20: (19, {"optimizer.weight_decay": 0.5}),
    21: (19, {"objective.generator_width": 0.75}),
    22: (19, {"batch": 32}),
    23: (19, {"objective.sharing": "all", "objective.generator_width": 1}),
    24: (19, local(1)),
    25: (20, {"optimizer.learning_rate": 8e-3, "optimizer.muon_ratio": 1}),
    26: (20, shape(3, 64, 4)),
    27: (20, {"optimizer.kind": "adamw"}),
    28: (20, {"objective.generator_depth": 0.5}),
    29: (20, {"objective.random_share": 0.2, "objective.kept_share": 0.05}),
    30: (20, WSD),
}


def settings(trials, number):
    return settings(trials, trials[number][0]) | trials[number][1] if number else START


def get_config(only=""):
    config = study(model="modern-tiny", corpus="pretrain/", tasks=["ud_english_ewt/"])
    config.budgets, config.seeds = [3e12], [100]
    config.finetune = {"batch": 16, "steps": 150, "length": 64, "max_rows": 300}
    config.overrides = {"validations": 1}
    arms = {
        f"{objective}-{number:02}": arm(objective, settings(trials, number))
        for objective, trials in (("mlm", MLM), ("rtd", RTD))
        for number in trials
    }
    config.arms = {name: trial for name, trial in arms.items() if re.match(only, name)}
    return config
