"""Publishes a study as a bundle, and resumes from one. docs/publishing.md describes both. Nothing here imports JAX."""

import logging
import os
import shutil
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from isoflop.errors import Busy, UserError
from isoflop.files import as_path, local_copy, new_folder, read_json, remove, require_unused, write_bytes, write_json
from isoflop.runs.folder import WITHHELD, Record, RunFolder
from isoflop.settings import require
from isoflop.studies import launchers
from isoflop.studies.bundle_files import (
    RECORDS,
    Contents,
    cells_of,
    folders_of,
    is_bundle,
    read_bundle,
    unpack_run,
    unpacked,
    write_bundle,
)
from isoflop.studies.bundle_merging import merged
from isoflop.studies.bundle_privacy import Scrubber, each_string
from isoflop.studies.manifest import FILE_NAME, SOURCE, read_manifest
from isoflop.studies.results import thinned_curve
from isoflop.studies.status import RECENT_ROWS

if TYPE_CHECKING:
    from isoflop.studies.definition import Sources
    from isoflop.studies.launchers.launch import Submission
    from isoflop.studies.report import Report

logger = logging.getLogger(__name__)

TASK_TEXT = ("labels", "templates")  # in a fine-tune's config
LOCAL_SETTINGS = ("corpus", "tasks", "distributed", "hosts", "host", "coordinator", "wandb")
# These repeat the other files of a report, and differ each time. `isoflop report` makes them.
LEFT_OUT = (".html", ".pdf")


@dataclass(frozen=True)
class Bundle:
    folder: Path
    runs: int  # that have ended, fine-tunes and tuning trials included
    complete: bool  # whether every run of the study has


def bundle(folder: str | Path, out: str | Path, weights: bool = False, study: str | Path | None = None) -> Bundle:
    """Writes or updates the bundle `out` from a study's folder.

    `study` is the study's file or shipped name, for a folder that has no record of it.
    """
    folder, out = as_path(folder), as_path(out)
    old = read_bundle(out) if is_bundle(out) else None
    if not old:
        require_unused(out)
    manifest = read_manifest(folder)
    require(manifest.cells, f"The study in {folder} has not been prepared yet. Try again once a run has begun.")
    source = read_json(folder / SOURCE) if (folder / SOURCE).is_file() else {}
    if study:
        source = _source(study, (source or (old.source if old else {})).get("overrides", {}))
        require(
            source and Path(study).stem == manifest.name, f"--study must be the file of {manifest.name}, not {study}."
        )
    code = source.pop("text", None)
    contents, originals = _gather(folder, each_string(Scrubber().text, source))
    if old:
        contents = merged(old, contents)
    if not contents.source:
        logger.warning(f"{folder} has no record of its study file, so the bundle lacks it. Name it with --study.")

    written, files = _report(contents)  # refuses what cannot be compared, before anything is written
    if old:
        write_bundle(out, contents)
    else:
        with new_folder(out) as partial:
            write_bundle(partial, contents)
    if code:
        write_bytes(out / Path(contents.source["file"]).name, Scrubber().code(code).encode())
    _replace_report(out, {name: content for name, content in files.items() if not name.endswith(LEFT_OUT)})
    for name in contents.curves.keys() & originals.keys() if weights else ():
        _copy_weights(RunFolder(folder / originals[name]), contents, name, out)
    return Bundle(out, sum(map(contents.has_ended, contents.runs)), written.complete)


def report(study_folder: str | Path) -> "Report":
    """Writes `report/` in a study's folder or a bundle. Raises UserError if the arms cannot fairly be compared."""
    from isoflop.studies.report import report as report_study  # `run` with a launcher has no need of matplotlib

    folder = as_path(study_folder)
    if not is_bundle(folder):
        return report_study(folder)
    written, files = _report(read_bundle(folder))
    _replace_report(folder, files)
    return replace(written, folder=folder / "report")


def restore(bundle_folder: str | Path, study_folder: str | Path) -> int:
    """Recreates a bundle's ended runs, without weights, and returns their number. Ended and running ones stay."""
    contents, folder = read_bundle(as_path(bundle_folder)), as_path(study_folder)
    if not (folder / FILE_NAME).exists():
        try:
            require_unused(folder, apart_from="data")
        except UserError:
            if not (folder / FILE_NAME).exists():  # or another shard has just written it
                raise
        folder.mkdir(parents=True, exist_ok=True)
        write_json(folder / FILE_NAME, contents.study)
    ended, count = set(filter(contents.has_ended, contents.runs)), 0
    around = {str(parent) for name in ended for parent in Path(name).parents}  # was being trained again
    # A run whose weights a fine-tune awaits must be trained anyway, so it keeps the progress that it has made.
    cells = read_manifest(folder).all_cells()
    awaited = {cell.folder for cell in cells if any(each.folder not in ended for each in cell.finetunes)}
    if_begun, if_absent = ended - awaited, ended | around
    for name in sorted(contents.runs):
        run = RunFolder(folder / name)
        if not run.result() and name in (if_begun if (config := run.config()) else if_absent):
            with suppress(Busy), run.claim(config or contents.runs[name]["config"]):
                if not run.result():  # or another shard has just restored it
                    unpack_run(contents, name, run.path)
                    run.drop_steps()
                    count += name in ended
            while run.config() is None and run.is_running():  # its holder refuses a folder with only fine-tunes in it
                time.sleep(0.1)
    logger.info(f"Restored {count:,} runs from {bundle_folder}")
    return count


def run(
    study: str | Path,
    out: str | Path,
    overrides: Mapping[str, Any] | None = None,
    corpus: "Sources | None" = None,
    tasks: "Sources | None" = None,
    shard: tuple[int, int] | None = None,
    *,
    from_bundle: str | Path | None = None,
    **launch: Any,
) -> "Report | Submission":
    """Runs whatever of a study is neither in `out` nor in `from_bundle`, and returns its report.

    docs/clusters.md has the options of `launch`. With `launcher="slurm"` or `dry_run`, returns at once with what
    was, or would be, started.
    """
    if from_bundle:
        name, own = read_bundle(as_path(from_bundle)).study["name"], Path(study).stem
        require(
            name in (own, Scrubber().text(own)),
            f"{from_bundle} holds the study {name}, not {own}. Run that study, or leave out --from.",
        )
        if not launch.get("dry_run"):
            restore(from_bundle, out)
    return launchers.run(study, out, overrides, corpus, tasks, shard, _source(study, overrides or {}), **launch)


def _source(study: str | Path, overrides: Mapping[str, Any]) -> Record:
    """Scrubbed where the study runs, since another user may bundle it on another host."""
    path = Path(study) if Path(study).suffix == ".py" else Path(__file__).parents[1] / "experiments" / f"{study}.py"
    if not path.is_file():
        return {}
    shared = {key: _typed(value) for key, value in overrides.items() if key not in LOCAL_SETTINGS}
    source = each_string(Scrubber().text, {"file": path.name, "overrides": shared})
    return source | {"text": Scrubber().code(path.read_bytes().decode(errors="replace"))}


def _typed(value: Any) -> str:
    """As on the command line."""
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)


def _gather(folder: Path, source: Record) -> tuple[Contents, dict[str, str]]:
    """All that is published of a study, and where each run came from. Other files are never read."""
    study, scrubber = read_json(folder / FILE_NAME), Scrubber(last_names=True)
    published = each_string(scrubber.text, study)
    pretrained = {cell["folder"] for cell in cells_of(study)}
    runs, curves, originals = {}, {}, {}
    for place in sorted(folders_of(*cells_of(study)), reverse=True):  # a run before the one that it started from
        run, name = RunFolder(folder / place), scrubber.text(place)
        records = {part: record for part in RECORDS if (record := getattr(run, part)()) is not None}
        if "config" in records:
            records["config"] |= {key: WITHHELD for key in TASK_TEXT if records["config"].get(key)}
            runs[name] = each_string(lambda text: text if scrubber.text(text) == text else WITHHELD, records)
            originals[name] = place
            if place in pretrained:
                curves[name] = each_string(scrubber.text, thinned_curve(run, last=RECENT_ROWS))
    return Contents(published, source, runs, curves), originals


def _report(contents: Contents) -> tuple["Report", dict[str, bytes]]:
    with unpacked(contents) as scratch:
        written = report(scratch)
        files = {path.name: path.read_bytes() for path in written.folder.iterdir()}
    return written, files | {".gitignore": "".join(f"*{suffix}\n" for suffix in LEFT_OUT).encode()}


def _replace_report(out: Path, files: Mapping[str, bytes]) -> None:
    from isoflop.studies.report.figures import NAMES

    (out / "report").mkdir(exist_ok=True)
    for path in list((out / "report").iterdir()):
        if path.name not in files and (NAMES.fullmatch(path.name) or path.name == "report.html"):  # out of date
            remove(path)
    for name, content in files.items():
        write_bytes(out / "report" / name, content)


def _copy_weights(run: RunFolder, contents: Contents, name: str, out: Path) -> None:
    """As a run's folder, which `isoflop.load` opens."""
    final, result = run.checkpoints / "final", contents.runs[name].get("result")
    if not (result and final.is_dir()) or RunFolder(out / name).result() == result:
        return
    remove(out / name)
    with new_folder(out / name) as partial:
        unpack_run(contents, name, partial)
        shutil.copytree(local_copy(run.tokenizer), partial / "tokenizer")
        shutil.copytree(local_copy(final), partial / "checkpoints" / "final")
        for mark in partial.rglob("commit_success.txt"):  # Orbax writes the checkpoint's path there
            os.truncate(mark, 0)
