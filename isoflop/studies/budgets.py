"""What a budget buys each arm, and the check that the arms then spend alike."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import cache, cached_property

from isoflop.settings import require
from isoflop.studies import jobs
from isoflop.studies.design import Design
from isoflop.studies.manifest import CONTROL, format_flops
from isoflop.studies.results import BUDGET_TOLERANCE
from isoflop.studies.variants import Setup, Variant
from isoflop.training.flops import Price
from isoflop.training.optimizers import Schedule
from isoflop.training.recipes import PretrainConfig


@dataclass(frozen=True)
class Purchase:
    config: PretrainConfig  # sized in steps
    price: Price

    @property
    def flops(self) -> float:
        return self.config.step_count() * self.price.flops


@dataclass(frozen=True)
class Budgets:
    """A budget of None is the size that the study gives in steps or tokens."""

    asked: Design
    fitted: Callable[[Setup], PretrainConfig]  # with its tokenizer's vocabulary

    def buy(self, setup: Setup, budget: float | None) -> Purchase:
        config = self.fitted(setup)
        sized = replace(config, budget=budget, tokens=None, steps=None) if budget else config
        steps, price = _priced(without_rate(sized))
        return Purchase(replace(config, budget=None, tokens=None, steps=steps), price)

    def nominal(self, variant: Variant, budget: float | None) -> float:
        """The FLOPs that the tables and the folder's name give."""
        if variant.arm == CONTROL:
            return 0.0
        return budget or max(self.buy(setup, None).flops for peer in self._peers(variant) for setup in peer.setups)

    def spent(self) -> float:
        """The FLOPs that all the study's pre-training takes, with each trunk counted once."""
        total, trunks = 0.0, dict[Hashable, int]()
        for slot in sorted(jobs.pretrainings(self.asked, jobs.cells(self.asked)), key=lambda slot: slot.budget or 0):
            bought, line = self.buy(slot.setup, slot.budget), (slot.setup.pretraining_key, slot.seed)
            steps = bought.config.step_count()
            total += (steps - trunks.get(line, 0)) * bought.price.flops
            if len(jobs.ladder(self.asked, slot)) > 1:
                trunks[line] = bought.config.optimizer.schedule.trunk(steps)
        return total

    def check(self) -> None:
        """Refuses a budget at which the arms would not spend alike."""
        spent: dict[float, list[tuple[float, str]]] = {}
        dearest_step = 0.0
        for variant in self.asked.trained:
            for budget in self.asked.budgets or (None,):
                bought = [self.buy(setup, budget) for setup in variant.setups]
                dearest_step = max(dearest_step, *(each.price.flops for each in bought))
                amounts = [(each.flops, variant.name) for each in bought]
                spent.setdefault(self.nominal(variant, budget), []).extend(amounts)
        for nominal, amounts in spent.items():
            extremes = ", ".join(f"{name} {format_flops(flops)}" for flops, name in (min(amounts), max(amounts)))
            enough = format_flops(1.01 * dearest_step / BUDGET_TOLERANCE)  # with room for its own rounding
            cure = "Raise the budget or lower the batch" if self.asked.budgets else "Give budgets in FLOPs"
            cure += f": any budget from {enough} will do at this batch."
            require(
                min(amounts)[0] >= max(amounts)[0] * (1 - BUDGET_TOLERANCE),
                f"In whole steps, the arms' FLOPs at {format_flops(nominal)} are over 1% apart ({extremes}). {cure}",
            )

    def _peers(self, variant: Variant) -> list[Variant]:
        """Those at the same point of the sweep, as far as every arm follows it."""
        return [other for other in self.asked.trained if all(other.swept[k] == variant.swept[k] for k in self._common)]

    @cached_property
    def _common(self) -> set[str]:
        return set.intersection(*(set(variant.swept) for variant in self.asked.trained))


def without_rate(config: PretrainConfig) -> PretrainConfig:
    """Runs that differ only in their rate or its schedule have the same step."""
    return replace(config, optimizer=replace(config.optimizer, learning_rate=1.0, schedule=Schedule()))


@cache
def _priced(config: PretrainConfig) -> tuple[int, Price]:
    return config.step_count(), config.price
