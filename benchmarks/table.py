"""Prints the benchmark's table from a file of results, with each row's latest."""

import argparse
import json
import statistics
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table

from benchmarks.contender import ROOT
from benchmarks.works import WORKS, Work

RESULTS = ROOT / "runs" / "benchmark" / "results.jsonl"
COMMANDS = "commands"
HEADERS = ("Work", "Size", "Target", "Ratio", "isoflop, per second", "Fastest peer", "Peak GB", "First, s", "Ceiling")

Record = dict[str, Any]


def spread(values: list[float], form: str) -> str:
    middle = f"{statistics.median(values):{form}}"
    return f"{middle} ({min(values):{form}}–{max(values):{form}})" if values[1:] else middle


def cells(record: Record, ceiling: float) -> list[str]:
    work, (ours, *peers) = Work(**{name: record[name] for name in Work.__annotations__}), record["results"]
    peer, target = max(peers, key=lambda each: each["speed"]), work.targets[ours["device"] != "cpu"]
    form = ",.0f" if ours["speed"] >= 100 else ".1f"
    firsts = [ours.get("cold_seconds"), ours.get("first_seconds"), peers[0].get("first_seconds")]
    shares = ""
    if "flops" in ours:
        counted, computed = (ours[name] * ours["speed"] / work.amount / ceiling for name in ("flops", "computed_flops"))
        shares = f"{counted:.0%}" + f" ({computed:.0%})" * (computed < 0.99 * counted)
    return [
        record["work"],
        f"{work.batch:,} × {work.length}" + f", layers={work.layers}" * bool(work.layers),
        f"{target:g}" if target else "",
        f"{ours['ratio']:.2f}" + " short" * (ours["ratio"] < (target or 0)),
        f"{spread(ours['rounds'], form)} {work.unit}",
        f"{spread(peer['rounds'], form)} {peer['name']}",
        # Preparing has helper processes, and its peer holds the whole corpus.
        f"{ours['peak_bytes'] / 1e9:.1f}, {peer['peak_bytes'] / 1e9:.1f}" * (work.kind != "preparing"),
        ", ".join(f"{seconds:.0f}" for seconds in firsts if seconds) if firsts[0] else "",
        shares,
    ]


def notes(records: list[Record], commands: Record | None, ceiling: float) -> list[str]:
    results = [(record, result) for record in records for result in record["results"]]
    hardware = {f"{each['device']} with ".removeprefix("cpu with ") + record["processor"] for record, each in results}
    software = {each["software"] + f" in {each['dtype']}" * bool(each["dtype"]) for _, each in results}
    lines = [
        f"On {'; '.join(sorted(hardware))}. {'; '.join(sorted(software))}.",
        "Speeds are the median and range of the rounds. Peak memory is isoflop's, then the fastest peer's.",
        "The first result takes so long from the start of a process: isoflop's with an empty compile cache, "
        "isoflop's again with the cache filled, and the eager peer's.",
    ] * bool(records)
    if ceiling:
        lines.append(
            f"The ceiling is {ceiling / 1e9:,.0f} GFLOP/s, the quickest large product of either library. Its share is "
            "by the step's price, and in brackets by the products that it computes, where those are fewer."
        )
    lines += [f"{record['work']} lacks a peer: {cause}." for record in records for cause in record["failures"]]
    compiling = [(record["work"], each["name"]) for record, each in results if each.get("keeps_compiling")]
    lines += [f"{work}: {name} still compiled in timed rounds." for work, name in compiling]
    for name, seconds in commands["seconds"].items() if commands else ():
        lines.append(f"`isoflop {name}` takes {spread(seconds, '.2f')} s, against a target of 0.5 s.")
    return lines


def start_up_note(record: Record) -> str:
    warm, is_pretraining = f"{spread(record['warm'], '.1f')} s", record["command"] == "pretrain"
    took = f"starts its first step after {warm}, against a target of 10 s" if is_pretraining else f"takes {warm}"
    return f"{record['work']} {took}. With an empty compile cache, {record['cold']:.0f} s."


def show(results: Path, markdown: bool = False) -> None:
    """Only the rows of the device that was timed last, since they share one ceiling."""
    latest = {record["work"]: record for record in map(json.loads, results.read_text().splitlines())}
    stepped = [record for record in latest.values() if record.get("kind") not in (None, "preparing")]
    device = max(stepped, key=lambda record: record.get("date", ""))["results"][0]["device"] if stepped else "cpu"
    others = [record for record in stepped if record["results"][0]["device"] != device]
    records = [latest[name] for name in WORKS if name in latest and latest[name] not in others]
    ceilings = [result.get("ceiling", 0) for record in records for result in record["results"]]
    rows, lines = (
        [cells(record, max(ceilings)) for record in records],
        notes(records, latest.get(COMMANDS), max([0, *ceilings])),
    )
    commands = [record for record in latest.values() if "command" in record]
    lines += [start_up_note(record) for record in commands if not stepped or record["on_gpu"] == (device != "cpu")]
    if markdown:
        print(*(f"| {' | '.join(row)} |" for row in (HEADERS, ["---"] * len(HEADERS), *rows)), "", sep="\n")
        return print(*(f"- {line}" for line in lines), sep="\n")
    table = Table(*(Column(header, no_wrap=True) for header in HEADERS), box=box.SIMPLE_HEAD, pad_edge=False)
    for row in rows:
        table.add_row(*row, style="yellow" if "short" in row[3] else None)
    Console(width=250).print(table)  # a narrow terminal wraps the lines, and no figure is cut
    print(*lines, sep="\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.table", description=__doc__)
    parser.add_argument("results", nargs="?", type=Path, default=RESULTS)
    parser.add_argument("--markdown", action="store_true")
    arguments = parser.parse_args()
    if not arguments.results.is_file():
        parser.error(f"{arguments.results} does not exist. Run `make benchmark` first.")
    show(arguments.results, arguments.markdown)
