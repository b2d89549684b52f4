"""Updates a bundle with a study that may lack some of its cells, as one on another machine does."""

from collections import defaultdict
from collections.abc import Hashable

from isoflop.errors import UserError
from isoflop.runs.folder import Record
from isoflop.settings import require
from isoflop.studies.bundle_files import Contents, cells_of, folders_of
from isoflop.studies.manifest import format_flops, qualified

CURE = "Nothing was changed. Choose another --out, or delete the bundle to replace it."


def merged(old: Contents, new: Contents) -> Contents:
    """Every run of both. Refuses if one table would then mix runs of other settings or data."""
    for key in ("name", "convention"):
        require(old.study[key] == new.study[key], f"The bundle holds a study with the {key} {old.study[key]}. {CURE}")
    tasks = {task["name"]: task for task in old.study["tasks"] + new.study["tasks"]}
    study = new.study | {kind: _cells(old, new, kind) for kind in ("cells", "trials")}
    if len(tasks) > len(new.study["tasks"]):
        study["tasks"] = list(tasks.values())
    scored_on = {(trial["search"], frozenset(run["task"] for run in trial["finetunes"])) for trial in study["trials"]}
    require(len(scored_on) == len(dict(scored_on)), f"The bundle's tuning trials were scored on other tasks. {CURE}")

    def is_newer(name: str) -> bool:
        # A restored run has an equal result, and its curve is already thinned.
        return not old.has_ended(name) or new.runs[name].get("result") not in (None, old.runs[name]["result"])

    newer = list(filter(is_newer, new.runs))
    runs = old.runs | {name: new.runs[name] for name in newer}
    curves = old.curves | {name: new.curves[name] for name in newer if name in new.curves}
    _require_one_recipe(study, {name: run for name, run in runs.items() if "result" in run or name in new.runs})
    return Contents(study, new.source or old.source, runs, curves)


def _require_one_recipe(study: Record, runs: dict[str, Record]) -> None:
    """An arm's seeds are averaged and its budgets joined, so its runs may differ only in those and by tuning."""
    first: dict[Hashable, object] = {}
    for cell in cells_of(study):
        name, tuned = qualified(cell["arm"], cell.get("qualifier", "")), cell.get("tuned", {})
        for run in (run for run in (cell, *cell["finetunes"]) if run["folder"] in runs):
            task = run.get("task")
            recipe = runs[run["folder"]]["config"] | {"seed": None, "start" if task else "steps": None}
            require(
                first.setdefault((name, task), set(tuned)) == set(tuned)
                and first.setdefault((name, task, cell.get("trial", False), *sorted(tuned.items())), recipe) == recipe,
                f"The bundle holds seeds or budgets of {name} from other settings or data. {CURE}",
            )


def _cells(old: Contents, new: Contents, kind: str) -> list[Record]:
    cells = {_identity(cell): cell for cell in new.study.get(kind, ())}
    searches: dict[Hashable, set[str]] = defaultdict(set)
    for cell in cells.values():
        searches[_place(cell)].add(cell.get("search", ""))
    listed, kept = folders_of(*cells_of(new.study)), {}
    for cell in old.study.get(kind, ()):
        twin = cells.get(_identity(cell))
        if twin and twin["folder"] == cell["folder"]:
            named = {(run["task"], run["seed"]) for run in twin["finetunes"]}
            own = [run for run in cell["finetunes"] if (run["task"], run["seed"]) not in named]
            _give_up(old, cell, folders_of(cell) - listed - {run["folder"] for run in own})
            cells[_identity(cell)] = twin | {"finetunes": twin["finetunes"] + own}
        elif twin or searches[_place(cell)] - {cell.get("search", "")}:
            _give_up(old, cell, folders_of(cell) - listed)
        elif not folders_of(cell) <= listed or _is_control_of_another(cell, old, listed):
            kept[_identity(cell)] = cell
    order = [*map(_identity, old.study.get(kind, ()))] if kept else []
    return [(cells.get(key) or kept[key]) for key in dict.fromkeys([*order, *cells]) if key in cells or key in kept]


def _is_control_of_another(cell: Record, old: Contents, listed: set[str]) -> bool:
    """Cells that a wider sweep has only renamed are dropped, but not a control that those which stay refer to."""
    served = (other for other in old.study["cells"] if other.get("control") == cell.get("qualifier"))
    return not cell["budget"] and not folders_of(*served) <= listed


def _give_up(old: Contents, cell: Record, replaced: set[str]) -> None:
    if any(map(old.has_ended, replaced)):
        name = f"{qualified(cell['arm'], cell.get('qualifier', ''))} {format_flops(cell['budget'])} seed {cell['seed']}"
        raise UserError(f"The bundle holds results of {name} from other settings or data. {CURE}")


def _place(cell: Record) -> Hashable:
    return cell["arm"], cell.get("qualifier", ""), cell["budget"], cell["seed"]


def _identity(cell: Record) -> Hashable:
    return _place(cell), frozenset(cell.get("tuned", {}).items())
