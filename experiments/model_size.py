"""Which size of model is best for a budget? A larger one takes fewer steps.

    isoflop run model_size --corpus corpus/ --out runs/model_size

Depth and width grow together, from half to twice those of the size's preset, or of `model=`. All have its learning
rate, unless `tune.optimizer.learning_rate=A,B,C` chooses one for each.
"""

from ml_collections import ConfigDict

from isoflop.models.presets import preset
from isoflop.studies.definition import arm
from isoflop.studies.sizes import sized


def get_config(size: str = "cpu", model: str = "") -> ConfigDict:
    config = sized(size)
    config.model = model or config.model
    config.convention = "matmul"  # the paper's formula overcharges a small model for its embeddings
    config.budgets = [config.budgets[0], 4 * config.budgets[0]]
    config.arms = {"mlm": arm("mlm")}
    shape = {name: getattr(preset(config.model), name) for name in ("width", "layers", "feed_forward_width")}
    config.sweep = [
        {f"model.{name}": max(1, int(scale * value)) for name, value in shape.items()}
        for scale in (0.5, 0.75, 1, 1.5, 2)
    ]
    return config
