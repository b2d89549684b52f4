"""What a user can ask of decoding. The command line imports this, so it does not import JAX."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from isoflop.settings import override, require, require_positive

# The settings that each strategy takes.
STRATEGIES = {
    "greedy": (),
    "beam": ("beams", "length_penalty", "n_best"),
    "top-k": ("top_k", "temperature"),
    "top-p": ("top_p", "top_k", "temperature"),
}
BEAMS, TOP_K, TOP_P = 4, 50, 0.9
MOST_BEAMS, LARGEST_PENALTY, LOWEST_TEMPERATURE = 64, 5, 1e-6


@dataclass(frozen=True)
class Decoding:
    strategy: Literal["greedy", "beam", "top-k", "top-p"] | None = None  # None is the first that takes the settings
    max_new_tokens: int = 128
    beams: int | None = None  # None is BEAMS
    length_penalty: float | None = None  # None is 1
    n_best: int | None = None  # None is 1
    top_k: int | None = None  # None is TOP_K for top-k, and no cut for top-p
    top_p: float | None = None  # None is TOP_P
    temperature: float | None = None  # None is 1
    seed: int = 0
    batch: int | None = None  # prompts at a time; None goes by their length
    chat: bool | None = None  # None uses the model's chat template if it has one
    precision: Literal["float32", "bf16"] = "float32"

    def __post_init__(self) -> None:
        require_positive(self, "max_new_tokens", "beams", "n_best", "top_k", "batch")
        require(
            self.top_p is None or 0 < self.top_p <= 1,
            f"top-p is a share of the probability, and must be above 0 and at most 1, not {self.top_p}. Try {TOP_P}.",
        )
        require(
            self.temperature is None or self.temperature >= LOWEST_TEMPERATURE,
            f"temperature must be at least {LOWEST_TEMPERATURE}, not {self.temperature}. For none, use greedy.",
        )
        beams = self.beams or BEAMS
        require(beams <= MOST_BEAMS, f"beams can be {MOST_BEAMS} at most, not {beams}.")
        require((self.n_best or 1) <= beams, f"{beams} beams cannot give the {self.n_best} best texts. Raise beams.")
        require(
            abs(self.length_penalty or 0) <= LARGEST_PENALTY,
            f"length_penalty must lie between -{LARGEST_PENALTY} and {LARGEST_PENALTY}, not {self.length_penalty}.",
        )
        require(0 <= self.seed < 2**32, f"seed must lie between 0 and {2**32 - 1}, not {self.seed}.")
        for name in self._given:
            owners = " or ".join(strategy for strategy, names in STRATEGIES.items() if name in names)
            require(
                name in STRATEGIES[self.kind],
                f"{name} has no effect with the strategy {self.kind}. Leave it out, or use the strategy {owners}.",
            )

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> "Decoding":
        return override(cls(), settings)

    @property
    def kind(self) -> str:
        return self.strategy or max(STRATEGIES, key=lambda kind: len(set(STRATEGIES[kind]) & set(self._given)))

    @property
    def _given(self) -> list[str]:
        return [name for names in STRATEGIES.values() for name in names if getattr(self, name) is not None]


def split_by_strategy(settings: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """For each strategy, the settings that apply to it, all of them checked."""
    split = {}
    for strategy, names in STRATEGIES.items():
        others = {name for each in STRATEGIES.values() for name in each} - set(names)
        others |= {"top_k"} if strategy == "top-p" else set()  # here it is meant for top-k alone
        split[strategy] = {name: settings[name] for name in settings.keys() - others} | {"strategy": strategy}
        Decoding.of(split[strategy])
    return split
