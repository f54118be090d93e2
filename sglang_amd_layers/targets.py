"""The GPU architectures that routes and launch configs are chosen for."""

import re
from dataclasses import dataclass

from .errors import UserError, suggest

KIB = 1024


@dataclass(frozen=True)
class Target:
    name: str
    family: str
    compute_units: int
    wave_size: int
    lds_bytes: int
    matrix_unit: str | None = None
    fp8_format: str | None = None

    @property
    def is_amd(self) -> bool:
        return self.name.startswith("gfx")

    @property
    def is_gpu(self) -> bool:
        return self.family != "CPU"

    @property
    def is_rdna(self) -> bool:
        return self.family.startswith("RDNA")

    @property
    def suits_aiter(self) -> bool:
        return self.family in ("CDNA3", "CDNA4")


CPU = Target("cpu", "CPU", 4, 32, 64 * KIB)
H100 = Target("sm90", "NVIDIA", 132, 32, 227 * KIB, "mma", "e4m3fn")

# CU counts are those of each target's best-known card; `detect` replaces them with the device's own.
AMD_TARGETS = {
    target.name: target
    for target in (
        Target("gfx90a", "CDNA2", 104, 64, 64 * KIB, "mfma"),
        Target("gfx942", "CDNA3", 304, 64, 64 * KIB, "mfma", "e4m3fnuz"),
        Target("gfx950", "CDNA4", 256, 64, 160 * KIB, "mfma", "e4m3fn"),
        Target("gfx1030", "RDNA2", 80, 32, 64 * KIB),
        Target("gfx1100", "RDNA3", 96, 32, 64 * KIB, "wmma"),
        Target("gfx1101", "RDNA3", 60, 32, 64 * KIB, "wmma"),
        Target("gfx1102", "RDNA3", 32, 32, 64 * KIB, "wmma"),
        Target("gfx1103", "RDNA3", 12, 32, 64 * KIB, "wmma"),
        Target("gfx1150", "RDNA3.5", 16, 32, 64 * KIB, "wmma"),
        Target("gfx1151", "RDNA3.5", 40, 32, 64 * KIB, "wmma"),
        Target("gfx1152", "RDNA3.5", 8, 32, 64 * KIB, "wmma"),
        Target("gfx1153", "RDNA3.5", 4, 32, 64 * KIB, "wmma"),
        Target("gfx1200", "RDNA4", 32, 32, 64 * KIB, "wmma", "e4m3fn"),
        Target("gfx1201", "RDNA4", 64, 32, 64 * KIB, "wmma", "e4m3fn"),
    )
}

# The test suite compiles every kernel for these.
COMPILED_TARGETS = ("gfx90a", "gfx942", "gfx950", "gfx1030", "gfx1100", "gfx1151", "gfx1201")

# Real targets that have no entry above. Listing them tells them from typos.
_PORTABLE_TARGETS = ("gfx900", "gfx906", "gfx908", "gfx1010", "gfx1031", "gfx1032", "gfx1035", "gfx1036", "gfx1250")

# Each card's memory in GiB. None where it is sold in several sizes, or shares the host's.
_CARDS: dict[str, dict[str, int | None]] = {
    # An MI250 is two GPUs of 64 GiB each.
    "gfx90a": {"MI200": 64, "MI210": 64, "MI250": 64, "MI250X": 64},
    "gfx942": {"MI300": None, "MI300A": None, "MI300X": 192, "MI308X": 192, "MI325X": 256},
    "gfx950": {"MI350X": 288, "MI355X": 288},
    "gfx1030": {"RX 6800": 16, "RX 6800 XT": 16, "RX 6900 XT": 16, "RX 6950 XT": 16, "W6800": 32},
    "gfx1100": {"RX 7900 XTX": 24, "RX 7900 XT": 20, "RX 7900 GRE": 16, "W7800": 32, "W7900": 48},
    "gfx1101": {"RX 7800 XT": 16, "RX 7700 XT": 12, "W7700": 16},
    "gfx1102": {"RX 7600": 8, "RX 7600 XT": 16},
    "gfx1103": {"780M": None},
    "gfx1150": {"890M": None, "Strix Point": None},
    "gfx1151": {"8060S": None, "Strix Halo": None},
    "gfx1200": {"RX 9060": 8, "RX 9060 XT": None},
    "gfx1201": {"RX 9070": 16, "RX 9070 XT": 16, "R9700": 32},
    "sm90": {"H100": 80},
}


def card_memory_gib(name: str) -> int | None:
    """None for a gfx name, which many cards share."""
    sizes = {_normalised(card): gib for cards in _CARDS.values() for card, gib in cards.items()}
    return sizes.get(_normalised(name))


def target_named(name: str) -> Target:
    """The target for a gfx name or a card's name. A gfx name that is not listed gets the portable path."""
    key = _normalised(name)
    key = next((arch for arch, cards in _CARDS.items() if key in map(_normalised, cards)), key)
    if target := {**AMD_TARGETS, CPU.name: CPU, H100.name: H100}.get(key):
        return target
    if re.fullmatch(r"gfx[0-9a-f]{3,4}", key):
        return Target(key, "unknown", 32, 64 if key.startswith("gfx9") else 32, 64 * KIB)
    raise _unknown(name)


def target_typed(name: str) -> Target:
    """Like `target_named` for what a person typed, where a gfx name that no GPU has is a typo."""
    target = target_named(name)
    if target.family == "unknown" and target.name not in _PORTABLE_TARGETS:
        raise _unknown(name)
    return target


def _normalised(name: str) -> str:
    without_features = name.lower().partition(":")[0]
    return re.sub(r"\b(amd|radeon|instinct|nvidia|ai|pro)\b|^rx|\brx|[\s_-]", "", without_features)


def _unknown(name: str) -> UserError:
    typed = name.lower() if name.lower().startswith("g") else name.upper()
    choices = [*AMD_TARGETS, *(card for cards in _CARDS.values() for card in cards)]
    return UserError(f"Unknown GPU {name!r}. {suggest(typed, choices)}")
