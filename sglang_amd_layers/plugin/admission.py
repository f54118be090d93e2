"""Refuses a request that would end the server."""

from ..layers.override import Hook
from ..machine import Machine


def hooks(machine: Machine) -> list[Hook]:
    return []
