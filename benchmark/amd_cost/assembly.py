"""Finds the loops in AMD assembly, and counts what one wave does in a turn of each."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, fields

_BLOCK = re.compile(r"^(?:\.L(BB\d+_\d+):|; %bb\.\d+:)", re.MULTILINE)
_INSTRUCTION = re.compile(r"^\s+((?:v|s|ds|global|buffer|flat|scratch)_\w+[^;\n]*)", re.MULTILINE)
_MATRIX = re.compile(r"v_(?:mfma|wmma)_\w+?_(\d+)x(\d+)x(\d+)(?:_(\d+)b)?")
_INTEGER_MULTIPLY = re.compile(r"v_(mul_(lo|hi)_[iu]32|mad_(co_)?[iu]64_[iu]32)")
_TRANSCENDENTAL = re.compile(r"v_(exp|log|rcp|rsq|sqrt|sin|cos)_")
_FULL_WAIT = re.compile(r"s_waitcnt .*vmcnt\(0\)|s_wait_loadcnt 0x0\b|s_wait_loadcnt_dscnt 0x[0-9a-f]{1,2}\b")


@dataclass(frozen=True)
class Counts:
    """For one wave. Bytes are for one of its lanes."""

    vector: float = 0
    integer_multiplies: float = 0
    """Among the vector instructions, as are the transcendentals."""
    transcendentals: float = 0
    matrix: float = 0
    multiply_adds: float = 0
    """Those of the matrix instructions."""
    lds: float = 0
    lds_bytes: float = 0
    barriers: float = 0
    full_waits: float = 0
    """Waits until no load from memory is in flight."""
    tile_bytes: float = 0
    """Loaded 8 or more at a time, as weights, keys and values are, and indices and scales are not."""
    loaded_bytes: float = 0
    stored_bytes: float = 0

    def __add__(self, other: "Counts") -> "Counts":
        return Counts(*(getattr(self, one.name) + getattr(other, one.name) for one in fields(self)))

    def __mul__(self, times: float) -> "Counts":
        return Counts(*(getattr(self, one.name) * times for one in fields(self)))


def _bytes_moved(name: str) -> int:
    """By one lane, from an instruction's name: ds_read2st64_b64, buffer_load_dwordx4, global_load_d16_hi_b16."""
    twice = 2 if re.search(r"(read|write)2|2addr", name) else 1
    if bits := re.search(r"_[bui](8|16|32|64|96|128)(_|$)", name):
        return twice * int(bits[1]) // 8
    if words := re.search(r"dword(?:x(\d))?", name):
        return 4 * int(words[1] or 1)
    if part := re.search("byte|short", name):
        return 1 if part[0] == "byte" else 2
    raise ValueError(f"The width of {name} is not known. Add it to {__name__}.")


def count(instruction: str) -> Counts:
    name = instruction.split()[0]
    if shape := _MATRIX.match(name):
        m, n, k, blocks = (int(size or 1) for size in shape.groups())
        return Counts(matrix=1, multiply_adds=m * n * k * blocks)
    if name.startswith("v_"):
        # A pair of dual-issued instructions stands on one line, and takes the time of one.
        slow, transcendental = (int(bool(kind.match(name))) for kind in (_INTEGER_MULTIPLY, _TRANSCENDENTAL))
        return Counts(vector=1, integer_multiplies=slow, transcendentals=transcendental)
    if name.startswith("ds_"):
        return Counts(lds=1, lds_bytes=_bytes_moved(name))
    if access := re.match("(?:global|buffer|flat)_(load|store)", name):
        size = _bytes_moved(name)
        if access[1] == "store":
            return Counts(stored_bytes=size)
        return Counts(loaded_bytes=size, tile_bytes=size if size >= 8 else 0)
    # RDNA4 splits a barrier into a signal and a wait.
    return Counts(barriers=name in ("s_barrier", "s_barrier_wait"), full_waits=bool(_FULL_WAIT.match(instruction)))


@dataclass(eq=False)
class Loop:
    """A loop, or a whole kernel. Both arms of a branch are counted, as if each turn took both."""

    instructions: list[str] = field(default_factory=list)
    """Without those of its inner loops."""
    inner: list["Loop"] = field(default_factory=list)

    @property
    def counts(self) -> Counts:
        return sum(map(count, self.instructions), Counts())

    def walk(self) -> Iterator["Loop"]:
        yield self
        for loop in self.inner:
            yield from loop.walk()


def parse(assembly: str) -> Loop:
    """Follows the compiler's comments on each block, since a loop's blocks need not lie side by side."""
    kernel, loops = Loop(), {}
    entry, *blocks = _BLOCK.split(assembly.partition(".Lfunc_end")[0])
    kernel.instructions += _INSTRUCTION.findall(entry)
    for label, text in zip(blocks[::2], blocks[1::2], strict=True):
        owner = kernel
        if member := re.search(r"in Loop: Header=(BB\w+)", text):
            owner = loops.setdefault(member[1], Loop())
        elif "Loop Header:" in text:
            owner, parents = loops.setdefault(label, Loop()), re.findall(r"Parent Loop (BB\w+)", text)
            (loops.setdefault(parents[-1], Loop()) if parents else kernel).inner.append(owner)
        owner.instructions += _INSTRUCTION.findall(text)
    return kernel


def one_turn(loop: Loop, tile_bytes: float) -> Counts:
    """One turn of the loop as its source has it, in which a lane loads `tile_bytes`.

    The compiler unrolls loops, so the bytes tell how many turns its body holds, or how often its inner loop runs.
    """
    own = loop.counts
    if len(loop.inner) > 1 or any(inner.inner for inner in loop.inner):
        raise ValueError("A hot loop may hold only one other loop.")
    if loop.inner:
        inner = loop.inner[0].counts
        turns = (tile_bytes - own.tile_bytes) / inner.tile_bytes
        # A body that holds two turns is left half way by an odd number of them.
        return own + inner * (turns if turns % 1 == 0.5 else _whole(turns))
    return own * (1 / _whole((own.tile_bytes or own.loaded_bytes) / tile_bytes))


def _whole(turns: float) -> int:
    if turns < 0.9 or abs(turns - round(turns)) > 0.3:
        raise ValueError(f"The loop's loads make {turns:.2f} turns, which is no whole number. Check its `Work`.")
    return round(turns)
