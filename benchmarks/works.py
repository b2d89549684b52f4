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
    attention_dropout: bool = True  # false leaves it out on both sides, which allows a GPU's fused attention
    script: Literal["latin", "chinese"] = "latin"
    gpu_batch: int | None = None  # None is `batch`
    targets: tuple[float | None, float | None] = (2, 2)  # ratios on a CPU and on a GPU; None runs only if named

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


def _base(model: str, objective: str, length: int) -> Work:
    return Work(
        "pretraining", model, 1024 // length, length, objective, 0.1, gpu_batch=16384 // length, targets=(1.5, 1.3)
    )


def _fused(work: Work) -> Work:
    return replace(work, attention_dropout=False, targets=(None, work.targets[1]))


_SMALL = Work("pretraining", "electra-small", 32, 128, "rtd", 0.1, gpu_batch=128)
WORKS = {
    "electra-small-mlm": replace(_SMALL, objective="mlm"),
    "electra-small-rtd": _SMALL,
    "electra-small-rtd-fused": _fused(_SMALL),
    "modern-tiny": Work("pretraining", "modern-tiny", 32, 64, "mlm"),
    "modern-small": Work("pretraining", "modern-small", 32, 128, "mlm", gpu_batch=128),
    "bert-base-128": _base("bert-base", "mlm", 128),
    "bert-base-512": _base("bert-base", "mlm", 512),
    "bert-base-512-fused": _fused(_base("bert-base", "mlm", 512)),
    "electra-base-128": _base("electra-base", "rtd", 128),
    "electra-base-512": _base("electra-base", "rtd", 512),
    "electra-base-512-fused": _fused(_base("electra-base", "rtd", 512)),
    "t5-small": Work("pretraining", "t5-small", 8, 128, "span_corruption", 0.1, gpu_batch=128, targets=(1.5, 1.5)),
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
    "preparing": Work("preparing", "wordpiece", 6_000, 300, targets=(0.8, None)),
    "preparing-chinese": Work("preparing", "bpe", 20_000, 300, script="chinese", targets=(0.8, None)),
    "loop": Work("loop", "modern-tiny", 32, 64, "mlm", steps=200, targets=(0.97, None)),
    "loop-small": Work("loop", "modern-small", 128, 128, "mlm", steps=2000, targets=(None, 0.95)),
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
