"""The GPU architectures that routes and launch configs are chosen for."""

import re
from dataclasses import dataclass

from ..errors import UserError, suggest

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
        Target("gfx1031", "RDNA2", 40, 32, 64 * KIB),
        Target("gfx1032", "RDNA2", 32, 32, 64 * KIB),
        Target("gfx1033", "RDNA2", 8, 32, 64 * KIB),
        Target("gfx1034", "RDNA2", 16, 32, 64 * KIB),
        Target("gfx1035", "RDNA2", 12, 32, 64 * KIB),
        Target("gfx1036", "RDNA2", 2, 32, 64 * KIB),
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
_PORTABLE_TARGETS = ("gfx900", "gfx906", "gfx908", "gfx90c", "gfx1010", "gfx1011", "gfx1012", "gfx1250")

# Each card's memory in GiB. None where it is sold in several sizes, or shares the host's.
_CARDS: dict[str, dict[str, int | None]] = {
    "gfx906": {"MI50": None, "MI60": 32, "Radeon VII": 16},
    "gfx908": {"MI100": 32},
    # An MI250 is two GPUs of 64 GiB each.
    "gfx90a": {"MI200": 64, "MI210": 64, "MI250": 64, "MI250X": 64},
    "gfx942": {"MI300": None, "MI300A": None, "MI300X": 192, "MI308": 192, "MI308X": 192, "MI325": 256, "MI325X": 256},
    "gfx950": {"MI350": 288, "MI350X": 288, "MI355": 288, "MI355X": 288},
    "gfx1010": {"RX 5700": 8, "RX 5700 XT": 8},
    "gfx1030": {"RX 6800": 16, "RX 6800 XT": 16, "RX 6900 XT": 16, "RX 6950 XT": 16, "W6800": 32, "V620": 32},
    "gfx1031": {"RX 6700": 10, "RX 6700 XT": 12, "RX 6750 XT": 12, "RX 6800M": 12},
    "gfx1032": {"RX 6600": 8, "RX 6600 XT": 8, "RX 6650 XT": 8, "W6600": 8},
    "gfx1034": {"RX 6400": 4, "RX 6500 XT": None},
    "gfx1035": dict.fromkeys(("660M", "680M")),
    "gfx1100": {
        "RX 7900": None, "RX 7900 XTX": 24, "RX 7900 XT": 20, "RX 7900 GRE": 16, "RX 7900M": 16, "W7800": 32,
        "W7900": 48,
    },
    "gfx1101": {"RX 7800 XT": 16, "RX 7700 XT": 12, "W7700": 16, "V710": 28},
    "gfx1102": {"RX 7600": 8, "RX 7600 XT": 16, "RX 7700S": 8, "W7500": 8, "W7600": 8},
    "gfx1103": dict.fromkeys(("740M", "760M", "780M")),
    "gfx1150": dict.fromkeys(("880M", "890M", "Strix Point", "Ryzen AI 9 365", "Ryzen AI 9 HX 370")),
    "gfx1151": dict.fromkeys((
        "8040S", "8050S", "8060S", "Strix Halo", "Ryzen AI Max", "Ryzen AI Max 385", "Ryzen AI Max 390",
        "Ryzen AI Max+ 395",
    )),
    "gfx1152": dict.fromkeys(("840M", "860M", "Krackan Point")),
    "gfx1200": {"RX 9060": 8, "RX 9060 XT": None},
    "gfx1201": {"RX 9070": 16, "RX 9070 XT": 16, "RX 9070 GRE": 12, "R9700": 32},
    "sm90": {"H100": 80},
}  # fmt: skip
_SIZE = r"\b([1-9]\d*) ?gi?b?\b"
_FILLER = r"\((tm|r)\)|\b(amd|radeon|instinct|nvidia|ryzen|ai|pro|graphics|series|oam|vf|pcie|hbm\w*|dual slot)\b"


def _cards_in(name: str) -> list[tuple[str, int | None]]:
    """(target, GiB). Drivers name several at once: "MI250X/MI250", "RYZEN AI MAX+ 395 w/ Radeon 8060S"."""
    known = {_normalised(card): (arch, gib) for arch, cards in _CARDS.items() for card, gib in cards.items()}
    # lspci gives the chip, and then the cards in brackets.
    parts = re.split(r"\bw/|\bwith\b|/", name.lower().rpartition("[")[2].partition("]")[0])
    return [known[part] for part in map(_normalised, parts) if part in known]


def card_memory_gib(name: str) -> int | None:
    """None for a gfx name, which many cards share."""
    sizes = {gib for _, gib in _cards_in(name)}
    # "MI250 128GB" is still two GPUs of 64.
    if (stated := re.search(_SIZE, name.lower())) and sizes and not re.search("mi ?250", name.lower()):
        return int(stated[1])
    return sizes.pop() if len(sizes) == 1 else None


def target_named(name: str) -> Target:
    """The target for a gfx name or a card's name. A gfx name that is not listed gets the portable path."""
    archs = {arch for arch, _ in _cards_in(name)}
    key = archs.pop() if len(archs) == 1 else _normalised(name)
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
    return re.sub(rf"{_FILLER}|{_SIZE}|\brx|[\s+™®-]", "", without_features.replace("_", " "))


def _unknown(name: str) -> UserError:
    choices = [*AMD_TARGETS, *(card for cards in _CARDS.values() for card in cards)]
    return UserError(f"Unknown GPU {name!r}. {suggest(name, choices)}")
