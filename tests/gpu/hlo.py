"""Reads what a compiled GPU program will launch, from its text."""

import collections
import dataclasses
import functools
import math
import re

LOOP = "decoding_loop"
"""The scope that marks a decoding loop among the others."""

_LAUNCHES_NOTHING = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "after-all"}
_LAUNCHES_NOTHING |= {"opt-barrier", "add-dependency", "while", "conditional", "call"}
_COLLECTIVES = ("all-reduce", "all-gather", "all-to-all", "reduce-scatter", "collective-permute")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.*?) ([a-z][a-z-]*)\((.*)")
_CALLEES = re.compile(r"(?:calls|body|condition|\w+_computations?)=(\{[^}]*\}|%[\w.-]+)")


@dataclasses.dataclass(frozen=True)
class Instruction:
    """One line of a program. `types` and `shapes` are its outputs', and `rest` follows its `op`."""

    name: str
    op: str
    types: tuple[str, ...]
    shapes: tuple[tuple[int, ...], ...]
    rest: str

    @property
    def size(self):
        """The number of entries in its largest output."""
        return max(map(math.prod, self.shapes), default=0)

    @property
    def callees(self):
        return re.findall(r"%([\w.-]+)", " ".join(_CALLEES.findall(self.rest)))


class Program:
    """A compiled program, or a part of it. Nested loops and all branches count once each."""

    def __init__(self, compiled, roots=None):
        self.compiled = compiled
        self._computations, entry = _parse(compiled.as_text())
        self._roots = roots or [entry]

    @property
    def scratch_bytes(self):
        """The whole program's temporaries, besides its arguments and results, on each device."""
        return self.compiled.memory_analysis().temp_size_in_bytes

    @property
    def steps(self):
        """Each decoding loop's condition and body. Inside `jit`, each size of the cache has one."""
        loops = (x for x in self.instructions if x.op == "while")
        return [Program(self.compiled, x.callees) for x in loops if f'{LOOP}/while"' in x.rest]

    @property
    def step(self):
        """The last of `steps`, which has the largest cache."""
        return self.steps[-1]

    @functools.cached_property
    def instructions(self):
        """Every instruction that is not inside a kernel."""

        def walk(names):
            for x in (x for name in names for x in self._computations[name]):
                yield x
                yield from walk(x.callees if x.op in ("while", "conditional", "call") else [])

        return list(walk(self._roots))

    @property
    def kernels(self):
        """The instructions that the device is given. A library's, such as a sort, counts as one."""
        launched = (x for x in self.instructions if x.op not in _LAUNCHES_NOTHING)
        return [x for x in launched if not x.op.endswith("-done")]

    @property
    def loops(self):
        """The loops within. Each of their iterations, like each step, is a round trip to the host.

        That waits for the device to learn whether to go on. A loop of fixed length needs no such
        wait, and a branch is taken within a CUDA graph, so neither is listed.
        """
        return [
            x for x in self.instructions if x.op == "while" and "known_trip_count" not in x.rest
        ]

    @property
    def collectives(self):
        """Maps each kind of exchange between devices to the entries that each one of them gives."""
        found = collections.defaultdict(list)
        for x in (inner for outer in self.instructions for inner in self._with_parts(outer)):
            if (op := x.op.removesuffix("-start")) in _COLLECTIVES:
                found[op].append(x.size)
        return dict(found)

    def copies(self, size, dtype):
        """Returns the kernels that write out a whole array of `size` entries, such as "bf16"."""
        return [
            x
            for x in self.kernels
            if (dtype, size) in zip(x.types, map(math.prod, x.shapes), strict=True)
            and not self.is_in_place(x)
        ]

    def is_in_place(self, kernel):
        """Says whether a kernel writes only a part of its output."""
        return any(x.op in ("scatter", "dynamic-update-slice") for x in self._with_parts(kernel))

    def _with_parts(self, instruction):
        yield instruction
        for name in instruction.callees if instruction.op in ("fusion", "async-start") else []:
            for x in self._computations[name]:
                yield from self._with_parts(x)


@functools.lru_cache(4)
def _parse(text):
    """Returns each computation's instructions by its name, and the name of the first to run."""
    computations = {}
    for line in text.splitlines():
        if header := re.match(r"(?:ENTRY )?%(\S+) \(.*\{$", line):
            current = computations[header[1]] = []
        elif computations and (found := _INSTRUCTION.match(line)):
            name, outputs, op, rest = found.groups()
            arrays = re.findall(r"(\w+)\[([\d,]*)\]", outputs)
            shapes = tuple(tuple(map(int, re.findall(r"\d+", sizes))) for _, sizes in arrays)
            current.append(Instruction(name, op, tuple(x for x, _ in arrays), shapes, rest))
    return computations, re.search(r"^ENTRY %(\S+)", text, re.MULTILINE)[1]
