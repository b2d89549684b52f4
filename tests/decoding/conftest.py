import itertools
from dataclasses import replace
from functools import cache

import jax
import numpy as np
import pytest

from isoflop.data.tokenizer import load_tokenizer
from isoflop.hub.network import WithHeads
from isoflop.models.presets import preset
from isoflop.pretrained import Model

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefghijklmno", "=", "3", "x", "."]
SHAPES = {
    "llama": ("llama-3.1-8b", {"key_value_heads": 2}),
    "t5": ("t5-small", {"relative_buckets": 8, "relative_distance": 20, "tied_output": False, "scale_output": False}),
    # What no published decoder here has: learned positions, biases, norms last, one shared block, local attention.
    "odd": ("bert-base", {"architecture": "decoder", "shared_block": True, "global_every": 2, "local_reach": 3}),
    "encoder": ("bert-base", {}),
}


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """Random models with so few words that texts often end early."""
    file = tmp_path_factory.mktemp("decoding") / "vocab.txt"
    file.write_text("\n".join(WORDS))

    @cache
    def build(kind):
        name, changes = SHAPES[kind]
        sizes = {"vocabulary_size": len(WORDS), "max_length": 200, "layers": 2, "width": 16, "feed_forward_width": 24}
        config = replace(preset(name), **sizes, heads=4, head_width=4, **changes)
        generator = np.random.default_rng(0)
        parameters = jax.tree.map_with_path(
            lambda path, leaf: generator.normal(path[-1].key == "scale", 0.3, leaf.shape).astype(np.float32),
            WithHeads(config, ("vocabulary_head",)).shapes(),
        )
        return Model(config, parameters, load_tokenizer(file).framed_for(config.architecture))

    return build


@pytest.fixture(scope="session")
def prompts():
    generator = np.random.default_rng(1)
    return [generator.integers(5, len(WORDS), length).tolist() for length in (1, 30, 2, 7, 17, 12, 3, 9)]


@pytest.fixture(scope="session")
def new_ids():
    """What a Transformers model writes, up to its end token."""

    def write(peer, inputs, **settings):
        rows = peer.generate(**inputs, do_sample=False, **settings)
        start = 1 if peer.config.is_encoder_decoder else inputs["input_ids"].shape[1]
        ends = np.atleast_1d(peer.generation_config.eos_token_id)
        return [list(itertools.takewhile(lambda index: index not in ends, row)) for row in rows[:, start:].tolist()]

    return write
