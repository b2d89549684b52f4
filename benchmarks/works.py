"""What is timed. Weights are random and texts are made up, so nothing is downloaded."""

from dataclasses import dataclass
from typing import Literal

NEW_TOKENS = 32
SWEEP_TASKS, SWEEP_SEEDS = 3, 5


@dataclass(frozen=True)
class Work:
    kind: Literal["pretraining", "finetuning", "prediction", "decoding"]
    model: str
    batch: int  # rows of a step; for prediction, of the file
    length: int  # tokens of a row or a prompt; the median, where rows are uneven
    objective: str = ""
    dropout: float = 0.0
    steps: int = 0  # of each fine-tuning run
    beams: int = 1

    @property
    def unit(self) -> str:
        return "rows" if self.kind in ("finetuning", "prediction") else "tokens"

    @property
    def amount(self) -> int:
        """The units in one repeat."""
        runs = SWEEP_TASKS * SWEEP_SEEDS
        per_row = {"pretraining": self.length, "finetuning": runs * self.steps, "prediction": 1, "decoding": NEW_TOKENS}
        return self.batch * per_row[self.kind]


WORKS = {
    "electra-small-mlm": Work("pretraining", "electra-small", 32, 128, "mlm", dropout=0.1),
    "electra-small-rtd": Work("pretraining", "electra-small", 32, 128, "rtd", dropout=0.1),
    "t5-small": Work("pretraining", "t5-small", 8, 128, "span_corruption", dropout=0.1),
    "llama-135m": Work("pretraining", "llama-135m", 4, 256, "causal_lm"),
    "finetuning-sweep": Work("finetuning", "bert-tiny", 32, 20, steps=60),
    "prediction-tiny": Work("prediction", "bert-tiny", 20_000, 20),
    "prediction-distilbert": Work("prediction", "distilbert", 500, 20),
    **{
        f"{model}-{strategy}-{batch}": Work("decoding", model, batch, 24, beams=beams)
        for model in ("t5-small", "llama-135m")
        for strategy, beams in (("greedy", 1), ("beam", 4))
        for batch in (1, 16)
    },
}
