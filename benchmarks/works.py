"""What is timed. Weights are random and texts are made up, so nothing is downloaded."""

from argparse import ArgumentParser, Namespace
from dataclasses import dataclass, replace
from typing import Literal

NEW_TOKENS = 32
SWEEP_TASKS, SWEEP_SEEDS = 3, 5
SIZES = {
    "batch": "rows",
    "length": "tokens in a row",
    "layers": "of the model",
    "steps": "of each run that is timed whole",
}


@dataclass(frozen=True)
class Work:
    kind: Literal["pretraining", "finetuning", "prediction", "decoding", "preparing", "loop"]
    model: str  # for preparing, the kind of tokenizer
    batch: int  # rows of a step; for prediction and preparing, of the file
    length: int  # tokens of a row or a prompt; the median, where rows are uneven
    objective: str = ""
    dropout: float = 0.0
    steps: int = 0  # of each fine-tuning run, or of the loop
    beams: int = 1
    layers: int | None = None  # None is the model's own
    script: Literal["latin", "chinese"] = "latin"
    gpu_batch: int | None = None  # None is `batch`
    targets: tuple[float, float | None] = (2, 2)  # ratios to the fastest peer, on a CPU and on a GPU

    @property
    def unit(self) -> str:
        return {"finetuning": "rows", "prediction": "rows", "preparing": "words"}.get(self.kind, "tokens")

    @property
    def amount(self) -> int:
        """The units in one repeat."""
        per_row = {
            "finetuning": SWEEP_TASKS * SWEEP_SEEDS * self.steps,
            "prediction": 1,
            "decoding": NEW_TOKENS,
            "loop": self.steps * self.length,
        }
        return self.batch * per_row.get(self.kind, self.length)


WORKS = {
    "electra-small-mlm": Work("pretraining", "electra-small", 32, 128, "mlm", 0.1, gpu_batch=128),
    "electra-small-rtd": Work("pretraining", "electra-small", 32, 128, "rtd", 0.1, gpu_batch=128),
    "t5-small": Work("pretraining", "t5-small", 8, 128, "span_corruption", 0.1, gpu_batch=256, targets=(1.5, 1.5)),
    "llama-135m": Work("pretraining", "llama-135m", 4, 256, "causal_lm", gpu_batch=32, targets=(1.5, 1.5)),
    "finetuning-sweep": Work("finetuning", "bert-tiny", 32, 20, steps=60, targets=(3, 5)),
    "prediction-tiny": Work("prediction", "bert-tiny", 20_000, 20, gpu_batch=100_000),
    "prediction-distilbert": Work("prediction", "distilbert", 500, 20, gpu_batch=20_000),
    **{
        f"{model}-{strategy}-{batch}": Work("decoding", model, batch, 24, beams=beams)
        for model in ("t5-small", "llama-135m")
        for strategy, beams in (("greedy", 1), ("beam", 4))
        for batch in (1, 16)
    },
}


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def add_sizes(parser: ArgumentParser) -> None:
    for name, meaning in SIZES.items():
        parser.add_argument(f"--{name}", type=positive, help=f"{meaning} (default: the work's own)")


def sized(work: Work, arguments: Namespace, on_gpu: bool) -> Work:
    work = replace(work, batch=work.gpu_batch) if on_gpu and work.gpu_batch else work
    return replace(work, **{name: size for name in SIZES if (size := getattr(arguments, name))})
