"""The peer's side: Transformers on PyTorch, as a skilled user would run it."""

import json
import tempfile
from collections.abc import Callable, Iterator
from functools import wraps
from itertools import product
from pathlib import Path
from typing import Any, SupportsFloat

import numpy as np
import torch
import transformers

from benchmarks.contender import CPU_MATRIX, GPU_MATRIX, LEARNING_RATE, Side, Variant, product_speed
from benchmarks.peer_pretraining import Pretraining, bfloat16_is_faster
from benchmarks.works import NEW_TOKENS, SWEEP_SEEDS, SWEEP_TASKS, Work

PLACE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
PREDICTION_TOKENS = 16384 if PLACE.type == "cuda" else 1024  # of a batch
BATCHES_PER_GROUP = 20
GRAPH_WIDTH = 16  # each shape is a CUDA graph of its own, so they are padded to a multiple of this

transformers.logging.disable_progress_bar()
torch.set_flush_denormal(True)  # as XLA does
torch.manual_seed(0)
torch._dynamo.config.fail_on_recompile_limit_hit = True  # or else a compiled peer would quietly run eagerly


def read(path: Path, tokenizer: transformers.PreTrainedTokenizerBase) -> tuple[list[list[int]], list[int]]:
    texts, labels = zip(*(line.split("\t") for line in path.read_text().splitlines()[1:]), strict=True)
    encoded = tokenizer.backend_tokenizer.encode_batch_fast(list(texts))
    return [each.ids for each in encoded], list(map(int, labels))


def padded(rows: list[list[int]], left: bool = False, multiple: int = 1) -> dict[str, torch.Tensor]:
    width = -(-max(map(len, rows)) // multiple) * multiple
    tokens = np.array([[0] * (width - len(row)) + row if left else row + [0] * (width - len(row)) for row in rows])
    tokens = torch.from_numpy(tokens).to(PLACE)
    return {"input_ids": tokens, "attention_mask": tokens > 0}


@torch.inference_mode()
def classify(model: torch.nn.Module, rows: list[list[int]]) -> np.ndarray:
    """Each row's probabilities, from batches of like length."""
    order, logits, start = np.argsort([-len(row) for row in rows]), [], 0
    while start < len(rows):
        end = start + max(1, PREDICTION_TOKENS // len(rows[order[start]]))
        logits.append(model(**padded([rows[index] for index in order[start:end]])).logits)
        start = end
    return torch.cat(logits).softmax(-1).cpu().numpy()[np.argsort(order)]


def grouped(rows: list[list[int]], size: int, seed: int) -> Iterator[np.ndarray]:
    generator, lengths = np.random.default_rng(seed), np.array([len(row) for row in rows])
    order, group = generator.permutation(len(rows)), size * BATCHES_PER_GROUP
    order = np.concatenate(
        [part[np.argsort(lengths[part])] for part in np.split(order, range(group, len(rows), group))]
    )
    return iter(generator.permutation(order.reshape(-1, size)))


def finetuning(work: Work, variant: Variant, folder: Path) -> Side:
    tokenizer, half = transformers.AutoTokenizer.from_pretrained(folder / "model"), bfloat16_is_faster(PLACE)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder / "model").to(PLACE)
    start = {name: weight.clone() for name, weight in model.state_dict().items()}
    # Scoring is too short to repay a second program.
    mode, multiple = ("reduce-overhead", GRAPH_WIDTH) if variant.cuda_graphs else (None, 1)
    learner = torch.compile(model, dynamic=True, mode=mode) if variant.compiled else model

    def run() -> float:
        accuracies = []
        for task, seed in product(range(SWEEP_TASKS), range(SWEEP_SEEDS)):
            if seed == 0:
                (rows, labels), dev = (read(folder / f"task{task}/{name}.tsv", tokenizer) for name in ("train", "dev"))
            model.train().load_state_dict(start)
            optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, weight_decay=0, fused=True)
            for batch in grouped(rows, work.batch, seed):
                targets = torch.tensor([labels[index] for index in batch], device=PLACE)
                with torch.autocast(PLACE.type, torch.bfloat16, enabled=half):
                    loss = learner(**padded([rows[index] for index in batch], multiple=multiple), labels=targets).loss
                loss.backward()
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
                optimizer.step()
                optimizer.zero_grad()
            accuracies.append(np.mean(classify(model.eval(), dev[0]).argmax(1) == dev[1]))
            with tempfile.TemporaryDirectory() as out:
                model.save_pretrained(out)
        return float(np.mean(accuracies))

    return _side(run, model, "bfloat16" if half else "float32")


def prediction(work: Work, variant: Variant, folder: Path) -> Side:
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "model")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder / "model").to(PLACE)
    if variant.compiled:
        model.compile(dynamic=True)
    return _side(lambda: float(classify(model, read(folder / "rows.tsv", tokenizer)[0])[::7, 0].mean()), model)


def compiled_steps(forward: Callable, mode: str) -> Callable:
    compiled = torch.compile(forward, dynamic=False, mode=mode)

    @wraps(forward)
    def either(**inputs: Any) -> Any:
        cache = next(value for value in inputs.values() if isinstance(value, transformers.Cache))
        cache = getattr(cache, "self_attention_cache", cache)
        return (compiled if cache.is_initialized else forward)(**inputs)

    return either


def decoding(work: Work, variant: Variant, folder: Path) -> Side:
    is_t5 = work.model.startswith("t5")
    kind = transformers.AutoModelForSeq2SeqLM if is_t5 else transformers.AutoModelForCausalLM
    model = kind.from_pretrained(folder / "model").to(PLACE)
    inputs = padded(json.loads((folder / "prompts.json").read_text()), left=not is_t5)
    settings = {"max_new_tokens": NEW_TOKENS, "num_beams": work.beams, "pad_token_id": 0, "do_sample": False}
    if variant.compiled:
        # The prompt is read once, eagerly. Transformers compiles the later steps itself, but not in a beam search.
        mode = "reduce-overhead" if variant.cuda_graphs else "default"
        settings["cache_implementation"] = "static"
        if work.beams == 1:
            settings["compile_config"] = transformers.CompileConfig(dynamic=False, mode=mode)
            settings["compile_config"]._compile_all_devices = True
        else:
            model.forward = compiled_steps(model.forward, mode)

    @torch.no_grad()
    def run() -> float:
        return float(model.generate(**inputs, **settings)[:, -NEW_TOKENS:].sum())

    return _side(run, model)


def pretraining(work: Work, variant: Variant, folder: Path) -> Side:
    training = Pretraining(work, variant, PLACE)
    return _side(training.step, training.loss, training.dtype)


def ceiling(dtype: str) -> float:
    """FLOP/s of one large product."""
    size = CPU_MATRIX if PLACE.type == "cpu" else GPU_MATRIX
    matrix = torch.randn(size, size, dtype=getattr(torch, dtype), device=PLACE)
    return product_speed(lambda: (matrix @ matrix)[0, 0].item(), 2 * size**3)


def _side(run: Callable[[], SupportsFloat], model: torch.nn.Module, dtype: str = "float32") -> Side:
    on_gpu = PLACE.type == "cuda"
    return Side(
        run,
        wait=torch.cuda.synchronize if on_gpu else lambda: None,
        device=torch.cuda.get_device_name() if on_gpu else "cpu",
        device_memory=torch.cuda.max_memory_allocated if on_gpu else lambda: None,
        software=f"Transformers {transformers.__version__}, PyTorch {torch.__version__}",
        dtype=dtype,
        compilations=lambda: torch._dynamo.utils.counters["stats"]["unique_graphs"],
        products=lambda: {"ceiling": ceiling(dtype)},
        parameters=sum(weight.numel() for weight in model.parameters()),
    )
