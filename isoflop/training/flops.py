"""The price of a training step: traced matrix products, or the ELECTRA paper's formula."""

import math
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Literal

import jax
from jax.extend.core import Jaxpr, jaxprs_in_params

from isoflop.data.special_tokens import SpecialTokens
from isoflop.errors import UserError
from isoflop.models.config import Kernels, ModelConfig
from isoflop.objectives.all_tokens_mlm import AllTokensMLM
from isoflop.objectives.base import Batch, Objective
from isoflop.objectives.electra_15 import Electra15
from isoflop.objectives.mlm import MaskedLM
from isoflop.objectives.replace_mlm import ReplaceMLM
from isoflop.objectives.rtd import GeneratorObjective, ReplacedTokenDetection
from isoflop.settings import require
from isoflop.training.optimizers import OptimizerConfig
from isoflop.training.step import Clock, Learner

Convention = Literal["matmul", "electra"]

# Part of every run's identity. Raise it when the same step would get another count.
COUNTER_VERSION = 1

MASKED = 20 / 128  # the paper's formula keeps this share of the positions, whatever the mask rate
# For that formula: the share of the positions at which the backbone predicts a word, and whether it has a binary head.
BACKBONE_HEADS: dict[type, tuple[float, bool]] = {
    MaskedLM: (MASKED, False),
    ReplaceMLM: (MASKED, False),
    AllTokensMLM: (1, True),
    ReplacedTokenDetection: (0, True),
    Electra15: (0, True),
}


@dataclass(frozen=True)
class Price:
    flops: float  # of one step
    parameters: int  # of the backbone
    trained_parameters: int  # with the heads and any generator


def placeholder_tokens(model: ModelConfig) -> SpecialTokens:
    """Special ids for pricing and timing without a tokenizer. No price depends on them."""
    return SpecialTokens(model.vocabulary_size, 0, 1, 2, 3, sentinels=(4,) * model.max_length, all=tuple(range(5)))


def count_products(jaxpr: Jaxpr) -> int:
    """Two FLOPs for each multiply-add of every matrix product and convolution, loop bodies times their length."""
    total = 0
    for equation in jaxpr.eqns:
        name, settings = equation.primitive.name, equation.params
        inner = [count_products(body) for body in jaxprs_in_params(settings)]
        shapes = [getattr(variable.aval, "shape", ()) for variable in (*equation.invars, *equation.outvars)]
        if name == "dot_general":
            (contracted, _), _ = settings["dimension_numbers"]
            total += 2 * math.prod(shapes[-1]) * math.prod(shapes[0][axis] for axis in contracted)
        elif name == "conv_general_dilated":
            outputs = shapes[1][settings["dimension_numbers"].rhs_spec[0]]
            total += 2 * math.prod(shapes[-1]) * math.prod(shapes[1]) // outputs
        elif name == "while" and any(inner):
            raise UserError("A while loop with matrix products has no fixed price. Use jax.lax.scan in the objective.")
        else:
            total += max(inner) if name == "cond" else sum(inner) * (settings["length"] if name == "scan" else 1)
    return total


def traced_price(model: ModelConfig, objective: Objective, optimizer: OptimizerConfig, batch: Batch) -> Price:
    """The price of the plain step on a batch of these shapes. Nothing is allocated or compiled."""
    learner = Learner(replace(model, kernels=Kernels()), objective, optimizer, placeholder_tokens(model))
    state = jax.eval_shape(lambda batch: learner.initial_state(learner.initial_parameters(0, batch)), batch)
    require("backbone" in state.parameters, f"{type(objective).__name__} must name one of its modules 'backbone'.")
    step = jax.make_jaxpr(learner.train)(state, batch, Clock(0, 0, 0.0))
    trained = [part for name, part in state.parameters.items() if name not in objective.frozen]
    return Price(float(count_products(step.jaxpr)), _size(state.parameters["backbone"]), _size(trained))


@lru_cache
def step_price(
    model: ModelConfig,
    objective: Objective,
    optimizer: OptimizerConfig,
    batch: int,
    length: int,
    convention: Convention = "matmul",
) -> Price:
    if convention == "matmul":
        return traced_price(model, objective, optimizer, objective.examples(length).placeholder(batch))
    price = step_price(model, objective, optimizer, batch, length, "matmul")
    return replace(price, flops=batch * length * _electra_flops_per_token(model, objective, length))


def _size(tree: Any) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(tree))


def _electra_flops_per_token(model: ModelConfig, objective: Objective, length: int) -> float:
    """The paper charges a backward pass as one forward pass, and the look-up of embeddings as a dense product.

    It prices only MLM and RTD. Its three other objectives are put together from the same terms.
    """
    require(
        type(objective) in BACKBONE_HEADS and not model.gated,
        "The ELECTRA paper's formula covers only its five objectives, on models shaped like BERT. "
        "Use the matmul convention.",
    )
    words, table = model.vocabulary_size, model.table_width

    def tower(config: ModelConfig) -> float:
        width, inner = config.width, config.feed_forward_width
        block = 8 * width**2 + 4 * width * (inner + length) + 10 * config.heads * length + 9 * inner + 20 * width + 5
        projection = 2 * width * table + width if table != width else 0
        return config.layers * block + 2 * table * (words + length + 2) + 11 * table + projection

    def predictor(config: ModelConfig, share: float) -> float:
        return tower(config) + share * (2 * table * (words + config.width) + 14 * table + 7 * words)

    share, detects = BACKBONE_HEADS[type(objective)]
    generator = predictor(objective.generator(model), MASKED) if isinstance(objective, GeneratorObjective) else 0
    return 2 * (generator + predictor(model, share) + detects * (2 * model.width**2 + 11 * model.width))
