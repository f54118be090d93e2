"""What a loop's instructions would cost on a card. These are estimates: nothing here was timed."""

from dataclasses import dataclass
from typing import NamedTuple

from sglang_amd_layers.hardware.targets import AMD_TARGETS, Target

from .assembly import Counts

LDS_BYTES_PER_CYCLE = 128
# Integer multiplies, and CDNA's transcendentals, take this many times as long as other vector instructions.
_SLOW = 4


class Range(NamedTuple):
    low: float
    high: float


@dataclass(frozen=True)
class Card:
    name: str
    target: Target
    simds: int
    """In one CU."""
    gigahertz: float
    gigabytes_per_second: int
    vector_cycles: int
    matrix_cycles: int
    """For a 16 x 16 x 16 product of 16-bit values."""

    def _matrix_cycles(self, multiply_adds: float) -> float:
        return multiply_adds / 16**3 * self.matrix_cycles / self.simds

    def cycles(self, counts: Counts, waves: int) -> tuple[float, float]:
        """A CU's time for one turn of a program: if nothing overlaps, and if all does that can."""
        is_cdna = not self.target.is_rdna
        slow = counts.integer_multiplies + is_cdna * counts.transcendentals
        vector = waves * (counts.vector + (_SLOW - 1) * slow) * self.vector_cycles / self.simds
        matrix = self._matrix_cycles(waves * counts.multiply_adds)
        lds = waves * self.target.wave_size * counts.lds_bytes / LDS_BYTES_PER_CYCLE
        # RDNA's matrix instructions run on its vector units.
        return vector + matrix + lds, max(vector, matrix, lds) if is_cdna else max(vector + matrix, lds)

    def headroom(self, counts: Counts, waves: int, streamed_bytes: float) -> Range:
        """The rate at which all CUs could take bytes in, over the rate at which memory gives them."""
        cycles_at_full_rate = streamed_bytes * self.target.compute_units * self.gigahertz / self.gigabytes_per_second
        return Range(*(cycles_at_full_rate / cycles for cycles in self.cycles(counts, waves)))

    def share_of_peak(self, counts: Counts, waves: int, multiply_adds: float) -> Range:
        """Of the time, how much the matrix units need for the products that the result needs."""
        return Range(*(self._matrix_cycles(multiply_adds) / cycles for cycles in self.cycles(counts, waves)))


CARDS = {
    card.target.name: card
    for card in (
        Card("RX 7900 XTX", AMD_TARGETS["gfx1100"], simds=2, gigahertz=2.5, gigabytes_per_second=960,
             vector_cycles=1, matrix_cycles=32),
        Card("Strix Halo", AMD_TARGETS["gfx1151"], simds=2, gigahertz=2.9, gigabytes_per_second=256,
             vector_cycles=1, matrix_cycles=32),
        Card("RX 9070 XT", AMD_TARGETS["gfx1201"], simds=2, gigahertz=2.97, gigabytes_per_second=640,
             vector_cycles=1, matrix_cycles=16),
        Card("MI300X", AMD_TARGETS["gfx942"], simds=4, gigahertz=2.1, gigabytes_per_second=5300,
             vector_cycles=4, matrix_cycles=16),
    )
}  # fmt: skip
