"""The settings of a pre-training run, and each preset's own values for them."""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from isoflop.errors import unknown
from isoflop.models.config import ModelConfig
from isoflop.models.presets import preset
from isoflop.objectives.base import Objective
from isoflop.objectives.catalog import OBJECTIVES
from isoflop.objectives.rtd import GeneratorObjective
from isoflop.settings import override, require, require_positive
from isoflop.training.flops import Convention, Price, placeholder_tokens, step_price
from isoflop.training.loading import load
from isoflop.training.optimizers import OptimizerConfig, Schedule

BUDGETS = ("budget", "tokens", "steps")


@dataclass(frozen=True)
class PretrainConfig:
    model: ModelConfig
    objective: Objective
    optimizer: OptimizerConfig
    batch: int
    length: int
    seed: int = 0
    # The run's size, in one of three units.
    budget: float | None = None  # FLOPs
    tokens: float | None = None
    steps: int | None = None
    convention: Convention = "matmul"

    def __post_init__(self) -> None:
        require_positive(self, "batch", "length", *BUDGETS)
        require(0 <= self.seed < 2**22, f"seed must lie between 0 and {2**22 - 1}, not {self.seed}.")
        require(
            self.length <= self.model.max_length,
            f"A length of {self.length} is past the model's {self.model.max_length} positions. Use a shorter one.",
        )

    @property
    def price(self) -> Price:
        self.objective.check(self.model, placeholder_tokens(self.model))
        return step_price(self.model, self.objective, self.optimizer, self.batch, self.length, self.convention)

    @property
    def is_sized(self) -> bool:
        return any(getattr(self, unit) for unit in BUDGETS)

    @property
    def flops(self) -> float:
        """What the run really spends."""
        return self.step_count() * self.price.flops

    def step_count(self) -> int:
        """The whole steps that the budget buys."""
        if self.steps:
            return self.steps
        amount = self.tokens or self.budget
        require(amount, "The run has no size. Give a budget in FLOPs, or tokens=N, or steps=N.")
        assert amount
        cost, unit = (self.batch * self.length, "tokens") if self.tokens else (self.price.flops, "FLOPs")
        require(
            amount >= cost,
            f"A budget of {amount:.3g} {unit} is under one step, which takes {cost:.3g}. Raise it or lower the batch.",
        )
        return math.floor(amount / cost)


@dataclass(frozen=True)
class Recipe:
    optimizer: OptimizerConfig
    batch: int
    length: int
    steps: int | None = None  # of the published run
    generator_steps: int | None = None  # of the published run with a generator, where there is one
    warmup_steps: int = 10_000  # of the published run; a run of another size keeps their share
    objective: Mapping[str, Any] = field(default_factory=dict)  # for each objective that has these settings
    with_generator: "Recipe | None" = None  # takes this one's place for the objectives that have a generator


def _bert(rate: float, **settings: Any) -> OptimizerConfig:
    return OptimizerConfig(learning_rate=rate, bias_correction=False, **settings)


def _muon(rate: float, **settings: Any) -> OptimizerConfig:
    return OptimizerConfig("muon", rate, beta2=0.98, epsilon=1e-8, schedule=Schedule(warmup=0.05), **settings)


def _modern(rate: float, batch: int, length: int, generator_width: float = 0.5) -> Recipe:
    """The settings that won the search in docs/results.md, carried over to any size. `rate` is RTD's."""
    masking = {"mask_rate": 0.3, "random_share": 0.3, "kept_share": 0.05}
    detection = masking | {"random_share": 0.2, "generator_width": generator_width, "discriminator_weight": 0.5}
    with_generator = Recipe(_muon(rate, weight_decay=0.1), batch, length, objective=detection)
    optimizer = _muon(2 * rate, muon_ratio=1.0, weight_decay=0.1)
    return Recipe(optimizer, batch, length, objective=masking, with_generator=with_generator)


def _nano() -> Recipe:
    """The search ran at this size. Its larger batch and stronger decay for RTD are not assumed to suit any other."""
    recipe = _modern(4e-3, 32, 32)
    assert recipe.with_generator
    return replace(
        recipe, with_generator=replace(recipe.with_generator, optimizer=_muon(4e-3, weight_decay=0.5), batch=64)
    )


def _llama(rate: float) -> OptimizerConfig:
    return OptimizerConfig(learning_rate=rate, beta2=0.95, weight_decay=0.1, schedule=Schedule("cosine"))


_SMALL = Recipe(_bert(5e-4), 128, 128, 1_450_000, 1_000_000)
_BASE = Recipe(_bert(2e-4), 256, 512, 1_000_000, 766_000, objective={"generator_width": 1 / 3})
_LARGE = Recipe(_bert(2e-4), 2048, 512, 464_000, 400_000)

# The first entry that a preset's name starts with is its recipe.
RECIPES = {
    "bert-small": _SMALL,
    "electra-small": _SMALL,
    "bert-large": _LARGE,
    "electra-large": replace(_LARGE, objective={"mask_rate": 0.25}),
    "roberta-large": Recipe(
        OptimizerConfig(learning_rate=4e-4, beta2=0.98, clip=None), 8192, 512, 500_000, None, 30_000
    ),
    "roberta": Recipe(OptimizerConfig(learning_rate=6e-4, beta2=0.98, clip=None), 8192, 512, 500_000, None, 24_000),
    **dict.fromkeys(("bert", "electra", "xlm-roberta", "distilbert", "albert"), _BASE),
    "modern-nano": _nano(),
    **dict.fromkeys(("modern-micro", "modern-tiny"), _modern(4e-3, 32, 64)),
    "modern-mini": _modern(3e-3, 64, 128),
    "modern-small": _modern(2e-3, 128, 128, generator_width=0.25),
    "modern": _modern(1e-3, 256, 512, generator_width=0.25),
    **dict.fromkeys(("t5-tiny", "llama-tiny"), Recipe(_muon(4e-3), 32, 64)),
    # T5 itself used Adafactor, and plain AdamW has diverged on T5 1.1.
    "t5": Recipe(_muon(1e-3), 128, 512),
    "llama-135m": Recipe(_llama(3e-3), 512, 2048),
    "llama-2-70b": Recipe(_llama(1.5e-4), 1024, 4096),
    "llama-2": Recipe(_llama(3e-4), 1024, 4096),
    "llama-3.1-405b": Recipe(_llama(8e-5), 512, 8192),
    **dict.fromkeys(("llama-3-70b", "llama-3.1-70b"), Recipe(_llama(1.5e-4), 512, 8192)),
    "llama": Recipe(_llama(3e-4), 512, 8192),
}
OWN_SHAPE = Recipe(_muon(2e-3), 128, 128)  # for a model of any architecture that is no preset
# A trained model is adapted gently, whatever trained it.
CONTINUED = Recipe(OptimizerConfig(learning_rate=1e-4, schedule=Schedule(warmup=0.06)), 32, 128)


def pretrain_config(
    model: str | ModelConfig,
    objective: str | Objective,
    overrides: Mapping[str, Any] | None = None,
    recipe: Recipe | None = None,
    elsewhere: Iterable[str] = (),
) -> PretrainConfig:
    """A preset's recipe with `overrides` applied."""
    overrides = dict(overrides or {})
    name, shape = (model, preset(model)) if isinstance(model, str) else ("", model)
    recipe = recipe or next((recipe for prefix, recipe in RECIPES.items() if name.startswith(prefix)), OWN_SHAPE)
    if isinstance(objective, str) and objective not in OBJECTIVES:
        raise unknown("objective", objective, OBJECTIVES)
    has_generator = issubclass(
        OBJECTIVES[objective] if isinstance(objective, str) else type(objective), GeneratorObjective
    )
    recipe = (has_generator and recipe.with_generator) or recipe
    if isinstance(objective, str):
        settings = {setting.name for setting in dataclasses.fields(OBJECTIVES[objective])}
        objective = OBJECTIVES[objective](**{key: value for key, value in recipe.objective.items() if key in settings})
    require(
        isinstance(objective, Objective),
        f"{objective!r} is not an objective. Give a name such as 'mlm', or an instance such as MaskedLM().",
    )
    steps = (has_generator and recipe.generator_steps) or recipe.steps
    optimizer = recipe.optimizer
    if steps:
        optimizer = replace(optimizer, schedule=replace(optimizer.schedule, warmup=recipe.warmup_steps / steps))
    units = [unit for unit in BUDGETS if overrides.get(unit) is not None]
    require(len(units) < 2, f"The run's size is given as {' and as '.join(units)}. Keep one.")
    length = min(recipe.length, shape.max_length)
    config = PretrainConfig(shape, objective, optimizer, recipe.batch, length, steps=None if units else steps)
    config = override(config, overrides, elsewhere)
    return replace(config, objective=config.objective.resolved(load))


def sources(objective: Objective) -> dict[str, str]:
    """The objective's settings that name a trained model, such as a teacher."""
    named = [setting.name for setting in dataclasses.fields(objective) if setting.metadata.get("source")]
    return {name: getattr(objective, name) for name in named}
