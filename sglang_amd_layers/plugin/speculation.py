"""Makes speculative decoding sample from the target model on ROCm."""

from ..layers.override import Hook
from ..machine import Machine


def hooks(machine: Machine) -> list[Hook]:
    return []
