"""95% intervals for one accuracy, and for the difference of two on the same questions."""

import math

_Z = 1.959964


def wilson(correct: int, total: int) -> tuple[float, float]:
    centre = (correct + _Z**2 / 2) / (total + _Z**2)
    half = _Z * math.sqrt(correct * (total - correct) / total + _Z**2 / 4) / (total + _Z**2)
    return max(0.0, centre - half), min(1.0, centre + half)


def _lower_bound(gained: int, lost: int, total: int) -> float:
    def rejected(difference: float) -> bool:
        # The most likely share of lost questions, were this the true difference.
        b = (2 * total - gained + lost) * difference - gained - lost
        share_lost = (math.sqrt(max(0.0, b * b + 8 * total * lost * difference * (1 - difference))) - b) / (4 * total)
        variance = total * (2 * share_lost + difference * (1 - difference))
        return gained - lost - total * difference > _Z * math.sqrt(max(0.0, variance))

    low, high = -1.0, (gained - lost) / total
    for _ in range(50):
        middle = (low + high) / 2
        low, high = (middle, high) if rejected(middle) else (low, middle)
    return low


def paired_difference(gained: int, lost: int, total: int) -> tuple[float, float]:
    """Tango's score interval, which stays honest when few or no answers differ."""
    return _lower_bound(gained, lost, total), -_lower_bound(lost, gained, total)
