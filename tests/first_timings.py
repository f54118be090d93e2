"""Runs the timings of a model's first start, and no server: `python -m tests.first_timings MODEL [SGLang's flags]`."""

import sys

from sglang_amd_layers import Machine
from sglang_amd_layers.checks.before_serving import findings_for_serving
from sglang_amd_layers.preflight.ask import describe
from sglang_amd_layers.preflight.description import Request

if __name__ == "__main__":
    model, *flags = sys.argv[1:]
    machine = Machine.detect()
    findings_for_serving(machine, describe(Request(model, machine, flags)).model)
