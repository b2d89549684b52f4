"""Runs encoded prompts in batches. Sizes are powers of two, so that few shapes are compiled."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import jax
import numpy as np
from rich.console import Console
from rich.progress import track

from isoflop.decoding import network
from isoflop.decoding.search import Search, Strategy, Texts
from isoflop.decoding.settings import BEAMS, TOP_K, TOP_P, Decoding
from isoflop.decoding.strategies import Beam, Greedy, Sampling
from isoflop.decoding.weights import place
from isoflop.models.config import Kernels
from isoflop.models.noise import Noise
from isoflop.pretrained import Model

SHORTEST = 32  # tokens: of a padded prompt, and of the room for new ones
BATCH, BATCH_SLOTS = 32, 32_768  # the most prompts, and the most tokens in the cache, unless a batch size is given
FIRST_SLOTS = 512  # for a batch's new tokens. Every step reads all the cache, so it starts small and doubles

Prompts = Sequence[Sequence[int]]
Found = list[tuple[list[int], float]]  # one prompt's texts, best first: ids with any end token, and score


def decode(
    model: Model, prompts: Prompts, settings: Decoding, watch: Callable[[list[int]], None] | None = None
) -> list[Found]:
    """What is found for each prompt. `watch` is shown the first one's ids after each step."""
    strategy = _strategy(settings)
    found: dict[int, Found] = {}
    batches, console = list(_batches(model, prompts, settings, strategy.beams)), Console(stderr=True)
    hidden = len(batches) < 2 or not console.is_terminal
    for numbers, size in track(batches, "Generating", console=console, transient=True, disable=hidden):
        rows = [prompts[number] for number in numbers]
        noise = _streams(np.uint32(settings.seed), np.resize(np.array(numbers, np.int32), size))
        texts = _decode_batch(model, rows, noise, settings, strategy, watch)
        for row, number in enumerate(numbers):
            beams = zip(texts.tokens[row], texts.lengths[row], texts.scores[row], strict=True)
            found[number] = [(ids[:length].tolist(), float(score)) for ids, length, score in beams if length]
    return [found[number] for number in range(len(prompts))]


def limit(model: Model, prompt: Sequence[int], settings: Decoding) -> int:
    """How many tokens may follow the prompt."""
    taken = len(prompt) if model.config.architecture == "decoder" else 0
    return min(settings.max_new_tokens, model.config.max_length - taken)


def _strategy(settings: Decoding) -> Strategy:
    temperature = settings.temperature or 1.0
    strategies: dict[str, Strategy] = {
        "greedy": Greedy(),
        "beam": Beam(settings.beams or BEAMS, 1.0 if settings.length_penalty is None else settings.length_penalty),
        "top-k": Sampling(temperature, settings.top_k or TOP_K),
        "top-p": Sampling(temperature, settings.top_k, settings.top_p or TOP_P),
    }
    return strategies[settings.kind]


@jax.jit
def _streams(seed: jax.Array, numbers: jax.Array) -> Noise:
    """A prompt's random numbers depend on the seed and on its place in the list, and on nothing else."""
    return Noise.of(seed, 0, numbers).fold("decoding")


def _batches(model: Model, prompts: Prompts, settings: Decoding, beams: int) -> Iterator[tuple[list[int], int]]:
    """The numbers of prompts of similar length, longest first, and how many rows they are padded to."""
    order = sorted(range(len(prompts)), key=lambda number: -len(prompts[number]))
    start = 0
    while start < len(order):
        longest = prompts[order[start]]
        slots = _bucket(len(longest)) + beams * min(settings.max_new_tokens, model.config.max_length)
        size = settings.batch or min(BATCH, max(1, BATCH_SLOTS // _bucket(slots)))
        size = min(size, _bucket(len(order), least=1))
        yield order[start : start + size], size
        start += size


def _decode_batch(
    model: Model,
    prompts: Prompts,
    noise: Noise,
    settings: Decoding,
    strategy: Strategy,
    watch: Callable[[list[int]], None] | None,
) -> Texts:
    dtype = "bfloat16" if settings.precision == "bf16" else "float32"
    config = replace(model.config, kernels=Kernels(dtype=dtype, unroll=True))  # type: ignore[arg-type]
    weights, size, beams = place(model, dtype), len(noise.states), strategy.beams
    tokens = np.full((size, _bucket(max(map(len, prompts)))), model.tokenizer.special.pad, np.int32)
    last, lengths, limits = tokens[:, 0].copy(), np.zeros(size, np.int32), np.zeros(size, np.int32)
    for row, prompt in enumerate(prompts):
        tokens[row, : len(prompt)], lengths[row], limits[row] = prompt, len(prompt), limit(model, prompt, settings)
        if config.architecture == "decoder":  # its first step reads the prompt's last token, and T5's reads padding
            last[row], lengths[row] = prompt[-1], len(prompt) - 1
    if config.architecture == "encoder_decoder":
        tokens = tokens[:, : config.max_length]

    room = min(_bucket(int(limits.max())), _bucket(FIRST_SLOTS // (size * beams)))
    context = network.read_prompts(config, weights, tokens, lengths, beams, room)
    search = Search.of(last, limits, np.array(model.tokenizer.ends, np.int32), noise, beams).with_more_room(room)
    while np.any(np.asarray(search.open)):
        if int(search.count) == room:
            context, search, room = network.with_more_room(context, room), search.with_more_room(room), 2 * room
        until = int(search.count) + 1 if watch else room
        context, search = network.write(config, weights, strategy, context, jax.device_put(search), until)
        if watch:
            watch(np.asarray(search.found.tokens)[0, 0, :until].tolist())
    return jax.device_get(search.found)


def _bucket(size: int, least: int = SHORTEST) -> int:
    return 1 << (max(size, least) - 1).bit_length()
