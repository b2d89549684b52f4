"""Models too large for one device: compiled for many, with nothing allocated."""

from dataclasses import replace

import jax
import numpy as np
import pytest

from isoflop.errors import UserError
from isoflop.models.config import Kernels
from isoflop.objectives.catalog import OBJECTIVES
from isoflop.training.devices import Execution
from isoflop.training.flops import placeholder_tokens
from isoflop.training.memory import plan_memory
from isoflop.training.recipes import pretrain_config
from isoflop.training.step import Clock, Learner
from isoflop.training.trainer import Trainer

MODELS = {"encoder": "modern-micro", "decoder": "llama-tiny", "encoder_decoder": "t5-tiny"}
SMALL = {"model.layers": 2, "model.vocabulary_size": 256, "optimizer.kind": "adamw", "batch": 64, "length": 32}


def trainer(config, **execution):
    sizes = (placeholder_tokens(config.model), config.batch, config.length)
    return Trainer(config.model, config.objective, config.optimizer, *sizes, Execution(**execution))


def test_the_state_is_created_sharded():
    sharded = trainer(pretrain_config("llama-tiny", "causal_lm", SMALL), fsdp=8)
    leaves = jax.tree.leaves(sharded.initial_state(0))
    held = sum(leaf.addressable_shards[0].data.nbytes for leaf in leaves)
    assert held == sharded.layout.state_bytes() == pytest.approx(sum(leaf.nbytes for leaf in leaves) / 8, rel=0.02)


@pytest.mark.slow
def test_little_memory_gives_smaller_passes_and_then_shards():
    config = pretrain_config("llama-tiny", "causal_lm", SMALL)
    execution = Execution(devices=2, unroll=False)
    free = plan_memory(config, execution)
    tight = plan_memory(config, replace(execution, memory=0.7 * free.bytes / 1e9))
    assert tight.bytes < 0.7 * free.bytes and tight.micro_batch < free.micro_batch and tight.fsdp == 1
    assert trainer(config, devices=2, micro_batch=1, memory=1.5 * free.state_bytes / 1e9).layout.fsdp == 2


def test_shards_that_do_not_divide_are_refused():
    with pytest.raises(UserError, match="fsdp=3 does not divide the 8 devices"):
        trainer(pretrain_config("llama-tiny", "causal_lm", SMALL), fsdp=3)


@pytest.mark.slow
def test_remat_saves_memory_and_a_deep_program_is_no_longer():
    def deep(layers):
        return pretrain_config("llama-tiny", "causal_lm", SMALL | {"model.layers": layers, "length": 256, "batch": 4})

    kept, computed = (plan_memory(deep(40), Execution(devices=1, remat=remat)) for remat in (False, True))
    assert computed.bytes - computed.state_bytes < 0.3 * (kept.bytes - kept.state_bytes)
    layouts = [trainer(deep(layers), devices=1).layout for layers in (40, 400)]
    lines = [layout.programs.lower(layout.placeholder).as_text().count("\n") for layout in layouts]
    assert lines[0] == lines[1]


@pytest.mark.slow
@pytest.mark.parametrize(("model", "objective"), [("llama-3.1-8b", "causal_lm"), ("t5-11b", "span_corruption")])
def test_a_large_model_compiles_for_64_devices(model, objective):
    config = pretrain_config(model, objective, {"batch": 64, "length": 512, "optimizer.kind": "adamw"})
    memory = plan_memory(config, Execution(devices=64, fsdp=64, remat=True))
    whole = 3 * 4 * config.price.trained_parameters  # weights and two moments, in float32
    assert memory.state_bytes == pytest.approx(whole / 64, rel=0.01)
    assert memory.bytes < whole / 5  # no device ever gathers all the weights
    assert sum(array.nbytes for array in jax.live_arrays()) < 1e9


@pytest.mark.slow
@pytest.mark.parametrize("name", OBJECTIVES)
def test_every_objective_lowers_for_tpu_and_cuda(name):
    kind = OBJECTIVES[name]
    model = pretrain_config(MODELS[kind.architectures[0]], "causal_lm", {"model.layers": 2}).model
    objective = kind(teacher="any", teacher_model=model) if name == "distillation" else kind()
    kernels = Kernels("bfloat16", "tpu", remat=True, shortcuts=True)
    optimizer = pretrain_config("modern-micro", "mlm").optimizer
    learner = Learner(replace(model, kernels=kernels), objective, optimizer, placeholder_tokens(model), micro_batch=2)
    batch = objective.examples(32).placeholder(4)
    state = jax.eval_shape(lambda batch: learner.initial_state(learner.initial_parameters(0, batch)), batch)
    clock = Clock(np.uint32(0), np.uint32(0), np.float32(0))
    exported = jax.export.export(jax.jit(learner.train), platforms=["tpu", "cuda"])(state, batch, clock)
    assert exported.platforms == ("tpu", "cuda") and "xbf16>" in exported.mlir_module()


def test_running_out_of_memory_names_the_settings_that_help():
    config = pretrain_config("llama-tiny", "causal_lm", SMALL)
    message = "ran out of memory. Run again with micro_batch=4 or remat=true or fsdp=8"
    with pytest.raises(UserError, match=message), trainer(config).explaining_memory():
        jax.numpy.ones(2**47).block_until_ready()  # more than the address space
