"""Reads a JAX profile: each operation of the compiled programs, its kind, and its share of the time."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from operator import itemgetter
from pathlib import Path

from google.protobuf.empty_pb2 import Empty
from google.protobuf.unknown_fields import UnknownFieldSet
from jax.profiler import ProfileData
from jaxlib.xla_client import hlo

INSTRUCTION = re.compile(r"^ +(?:ROOT )?%(\S+) = \(?(\w+\[[\d,]*\]).*? ([\w-]+)\((.*)", re.MULTILINE)
CONTROL = {"while", "call", "conditional"}  # their time is that of the operations inside
VIEWS = {"bitcast", "tuple", "get-tuple-element"}  # take no time
EXCHANGES = {"all-reduce", "all-gather", "reduce-scatter", "all-reduce-start", "all-reduce-done"}
MOVES = {"parameter", "constant", "bitcast", "reshape", "broadcast", "tuple", "get-tuple-element", "convert", "copy"}
MOVES |= {"transpose", "slice", "concatenate", "pad", "dynamic-slice", "dynamic-update-slice", "reverse"}


@dataclass(frozen=True)
class Operation:
    kind: str
    label: str
    flops: int = field(default=0, compare=False)  # of its matrix products
    inputs: frozenset[str] = field(default=frozenset(), compare=False)  # the instructions whose results it reads


def timed_operations(profile: Path) -> tuple[Counter[Operation], Counter[Operation], Counter[Operation]]:
    """Seconds, calls and FLOPs. Operations that run at the same moment share it equally."""
    programs = {name: dict(_operations(text)) for name, text in _programs(profile.read_bytes())}
    planes = list(ProfileData.from_file(str(profile)).planes)
    spans, ends = [], {}
    for plane in [plane for plane in planes if plane.name.startswith("/device:")] or planes:
        for event in (event for line in plane.lines for event in line.events):
            facts = dict(event.stats)
            if event.name.startswith("end: "):  # a CPU's operation may return early, and go on in other threads
                ends[facts.get("_c")] = event.end_ns
            elif "hlo_op" in facts:
                program = programs.get(f"{facts.get('hlo_module')}({facts.get('program_id')})", {})
                operation = program.get(facts["hlo_op"], Operation("unknown", facts["hlo_op"]))
                if operation.kind != "control":
                    spans.append((event.start_ns, event.end_ns, operation, facts))
    # An operation's end is often noted only after those that it set off. It had ended when the first of them began.
    latest, timed = {}, []
    for start, end, operation, facts in sorted(spans, key=itemgetter(0)):
        run = (facts.get("program_id"), facts.get("device_ordinal"))
        for earlier in filter(None, (latest.get((run, name)) for name in operation.inputs)):
            earlier[2] = min(earlier[2], start)
        timed.append([operation, start, max(end, ends.get(facts.get("_p", "none"), 0))])
        latest[run, facts["hlo_op"]] = timed[-1]
    seconds, calls, flops, changes = Counter(), Counter(), Counter(), defaultdict(Counter)
    for operation, start, end in timed:
        calls[operation] += 1
        flops[operation] += operation.flops
        changes[start][operation] += 1
        changes[end][operation] -= 1
    running, before = Counter(), 0.0
    for moment in sorted(changes):
        for operation, count in running.items():
            seconds[operation] += (moment - before) / 1e9 * count / running.total()
        running, before = running + changes[moment], moment
    return seconds, calls, flops


def _programs(profile: bytes) -> Iterator[tuple[str, str]]:
    """Each program's name and HLO text, which JAX's own reader leaves out. The numbers are xplane.proto's fields."""

    def follow(message: bytes, *path: int) -> list[bytes]:
        parts = [part.data for part in UnknownFieldSet(Empty.FromString(message)) if part.field_number == path[0]]
        return [found for part in parts for found in follow(part, *path[1:])] if path[1:] else parts

    (plane,) = (plane for plane in follow(profile, 1) if follow(plane, 2) == [b"/host:metadata"])
    for program in follow(plane, 4, 2):
        for module in follow(program, 5, 6, 1):
            yield follow(program, 2)[0].decode(), hlo.HloModule.from_serialized_hlo_module_proto(module).to_string()


def _operations(text: str) -> Iterator[tuple[str, Operation]]:
    bodies = dict(re.findall(r"^%(\S+) \(.*\{\n((?: .*\n)*)", text, re.MULTILINE))
    shapes = {name: _sizes(shape) for name, shape, _, _ in INSTRUCTION.findall(text)}
    stacks, sources = _stacks(text), dict[str, frozenset[str]]()

    def expanded(instruction: tuple[str, ...]) -> list[tuple[str, ...]]:
        body = bodies.get(_found(r"calls=%([^\s,]+)", instruction[3]), "")
        return [part for inner in INSTRUCTION.findall(body) for part in expanded(inner)] or [instruction]

    for name, shape, opcode, rest in INSTRUCTION.findall(text):
        parts, flops = expanded((name, shape, opcode, rest)), 0
        for product, _, _, settings in parts:
            if axes := _found(r'lhs_contracting_dim\w*"?[=:][{\[]([\d,"]+)', settings):
                summed = math.prod(shapes[_found(r"%([^\s,)]+)", settings)][axis] for axis in _sizes(f"[{axes}"))
                flops += 2 * math.prod(shapes[product]) * summed
                shape += f" over {summed}"
        # A fusion may have lost its origin, which its last parts still have.
        origins = " ".join([rest, *(part[3] for part in reversed(parts))])
        scope, stack = _found(r'op_name="([^";]*)', origins), stacks.get(_found(r"frame_id=(\d+)", origins), "")
        kind = _kind({part[2] for part in parts}, scope, stack, flops)
        place = "/".join(re.sub(r"\w*jit\(.*?\)/|Block/", "", scope).split("/")[-3:])
        operands = re.findall(r"%([^\s,)]+)", rest.partition("), ")[0])
        inputs = frozenset().union(*(sources.get(operand, ()) for operand in operands))
        sources[name] = inputs if opcode in VIEWS else frozenset([name])
        label = f"{re.sub(r'[.0-9]+$', '', name)} {shape} {'<' * ('transpose(' in scope)}{place}"
        yield name, Operation(kind, label, flops, inputs)


def _kind(opcodes: set[str], scope: str, stack: str, flops: int) -> str:
    if opcodes & CONTROL:
        return "control"
    if opcodes & EXCHANGES:
        return "between devices, with waiting"
    if re.search(r"Learner\.train|optimizers\.py", stack) and "gradients" not in stack and "jvp" not in scope:
        return "optimiser"
    if re.search(r"attention/(?!query|key|value|output)", scope):
        return "attention's products" if flops else "attention's other work"
    if flops:
        return "matrix products"
    if opcodes & {"gather", "scatter", "sort", "custom-call"}:
        return "gathers, scatters and sorts"
    return "copies" if opcodes <= MOVES else "other element-wise"


def _stacks(text: str) -> dict[str, str]:
    """The files and functions of each stack frame and its callers."""

    def table(name: str) -> dict[str, str]:
        return dict(line.split(" ", 1) for line in _found(rf"\n{name}\n((?:.+\n)*)", text).splitlines())

    files, functions, places, frames = map(table, ("FileNames", "FunctionNames", "FileLocations", "StackFrames"))
    stacks, first = {}, None
    for frame, links in frames.items():
        place, parent = re.findall(r"\d+", links)
        first = int(parent) if first is None else first  # the first frame has no caller
        file, function = re.findall(r"\d+", places[place])[:2]
        stacks[frame] = f"{stacks.get(str(int(parent) - first), '')} {files[file]} {functions[function]}"
    return stacks


def _found(pattern: str, text: str) -> str:
    return match[1] if (match := re.search(pattern, text)) else ""


def _sizes(shape: str) -> list[int]:
    return [int(size) for size in re.findall(r"\d+", shape.partition("[")[2])]
