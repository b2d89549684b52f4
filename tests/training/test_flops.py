import math
from dataclasses import replace

import jax
import jax.numpy as jnp
import pytest

import isoflop
from isoflop.errors import UserError
from isoflop.models.config import Kernels
from isoflop.models.presets import PRESETS
from isoflop.training.flops import count_products, step_price
from isoflop.training.recipes import pretrain_config

# For the paper's runs: its own count, and their matrix products.
PUBLISHED_RUNS = {
    ("bert-small", "mlm"): (1.419e18, 1.55e18),
    ("electra-small", "rtd"): (1.294e18, 1.15e18),
    ("bert-base", "mlm"): (6.428e19, 7.72e19),
    ("electra-base", "rtd"): (6.425e19, 6.71e19),
    ("bert-large", "mlm"): (7.117e20, 9.70e20),
    ("electra-large", "rtd"): (7.118e20, 9.02e20),
}


@pytest.mark.parametrize(("model", "objective"), PUBLISHED_RUNS)
def test_the_papers_runs(model, objective):
    papers, products = PUBLISHED_RUNS[model, objective]
    assert isoflop.flops(model, objective, {"convention": "electra"})["flops"] == pytest.approx(papers, rel=1e-3)
    assert isoflop.flops(model, objective)["flops"] == pytest.approx(products, rel=1e-2)


@pytest.mark.slow
def test_the_papers_other_objectives_are_priced_from_its_terms():
    def per_step(objective):
        return isoflop.flops("electra-base", objective, {"convention": "electra", "model.layers": 1})["flops_per_step"]

    words, binary = 2 * 768 * (30522 + 768) + 14 * 768 + 7 * 30522, 2 * 768**2 + 11 * 768
    extra = {"electra_15": 0, "replace_mlm": 0.15625 * words - binary, "all_tokens_mlm": words}
    assert {name: (per_step(name) - per_step("rtd")) / (2 * 256 * 512) for name in extra} == extra


def closed_form(model, length, mask_rate, muon):
    """The FLOPs of one example, and of the optimiser, for each architecture's usual objective."""
    width, inner, table = model.width, model.feed_forward_width, model.table_width
    queries, keys = model.heads * model.width_per_head, model.key_heads * model.width_per_head
    attention = [(width, queries)] * 2 + [(width, keys)] * 2
    block = attention + [(width, inner)] * (3 if model.gated else 2)
    products = model.layers * length * (sum(map(math.prod, block)) + 2 * length * queries)
    products += length * table * width * (table != width)
    matrices = model.layers * block
    if model.architecture == "encoder":
        products += math.ceil(mask_rate * length) * table * (width + model.vocabulary_size)
    elif model.architecture == "decoder":
        products += length * width * model.vocabulary_size
    else:
        target = {512: 114, 64: 14}[length]  # 114 is T5's own
        per_token = sum(map(math.prod, block)) + 2 * width * queries + 2 * (target + length) * queries
        products += model.layers * (target * per_token + 2 * length * width * keys)
        products += target * width * model.vocabulary_size
        matrices += model.layers * (block + attention)
    newton_schulz = sum(5 * (4 * min(shape) ** 2 * max(shape) + 2 * min(shape) ** 3) for shape in matrices)
    return 6 * products, newton_schulz * muon


QUICK = ("bert-small", "modern-tiny", "albert-base", "t5-small", "llama-3.1-405b")


@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in PRESETS]
)
def test_every_presets_count_is_the_closed_form(name):
    objectives = {"encoder": "mlm", "decoder": "causal_lm", "encoder_decoder": "span_corruption"}
    config = pretrain_config(name, objectives[PRESETS[name].architecture])
    mask_rate = 0.25 if name == "electra-large" else 0.3 if name.startswith("modern") else 0.15
    example, optimizer = closed_form(config.model, config.length, mask_rate, config.optimizer.kind == "muon")
    assert config.price.flops == pytest.approx(config.batch * example + optimizer, rel=1e-9)


def test_no_speed_setting_changes_the_count():
    config = pretrain_config("modern-micro", "rtd")
    fast = replace(config.model, kernels=Kernels("bfloat16", "cpu", unroll=True, shortcuts=True))
    assert step_price(fast, config.objective, config.optimizer, config.batch, config.length) == config.price


def test_loops_count_once_a_turn_and_branches_at_their_dearest():
    def program(matrix):
        looped, _ = jax.lax.scan(lambda carry, _: (jax.jit(jnp.matmul)(carry, matrix), None), matrix, length=7)
        return jax.lax.cond(looped[0, 0] > 0, lambda: looped @ looped, lambda: looped)

    assert count_products(jax.make_jaxpr(program)(jnp.ones((5, 5))).jaxpr) == 8 * 2 * 5**3


def test_what_cannot_be_priced_is_refused():
    endless = jax.make_jaxpr(lambda start: jax.lax.while_loop(lambda m: m[0, 0] < 9, lambda m: m @ m, start))
    with pytest.raises(UserError, match="while loop"):
        count_products(endless(jnp.ones((2, 2))).jaxpr)
    with pytest.raises(UserError, match="matmul convention"):
        isoflop.flops("modern-micro", "mlm", {"convention": "electra"})


def test_a_budget_rounds_down_to_whole_steps():
    step = isoflop.flops("modern-micro", "mlm")["flops"]
    assert isoflop.flops("modern-micro", "mlm", {"budget": 7.99 * step})["steps"] == 7
    assert isoflop.flops("modern-micro", "mlm", {"tokens": 3 * 32 * 64 + 5})["steps"] == 3
