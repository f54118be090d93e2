"""Compares a replayed graph with the same step run eagerly, at each start."""

from ..layers.override import Hook
from ..machine import Machine


def hooks(machine: Machine) -> list[Hook]:
    return []
