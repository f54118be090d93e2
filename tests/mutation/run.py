"""Plants each fault in turn, and prints what the checks say of it as one JSON line: [fault, what caught it or null].

Run as `python -m tests.mutation.run`. Every op and kernel of the package is found by itself.
Its argument is `arguments` or `branches`.
"""

import inspect
import json
import os
import shutil
import sys
import tempfile
import time
from dataclasses import replace

import triton.language as tl

from tests.mutation import arguments, branches
from tests.support import ROOT


def in_a_fork(function):
    """A faulty kernel may write anywhere. Like `doctor`, this counts a crash as caught."""
    reading, writing = os.pipe()
    if not (pid := os.fork()):
        try:
            os.write(writing, json.dumps(function()).encode())
        finally:
            os._exit(0)
    os.close(writing)
    with os.fdopen(reading) as pipe:
        reply = pipe.read()
    os.waitpid(pid, 0)
    return json.loads(reply) if reply else "aborted"


def caught(case, route):
    from sglang_amd_layers.checks.tasks import FAILED, Task
    from sglang_amd_layers.checks.worker import judge

    outcome = judge(Task(0, case.op.name, case.layer, route), case)
    return outcome.detail if outcome.status == FAILED else None


def checks_of(op, dtype, due_before_serving):
    """(case, route) for what is run of this op whatever the model: by `doctor`, or also before serving."""
    from sglang_amd_layers import Machine
    from sglang_amd_layers.checks import before_serving, cases, plan, runner
    from sglang_amd_layers.models.model import FALLBACK_SHAPES, Model

    machine, model = Machine.detect(), Model(FALLBACK_SHAPES, cases.option_sites(op.name, dtype)[:1])
    every, tasks = cases.all_cases(model, machine), runner.tasks_for(model, machine)
    if due_before_serving:
        needed, optional = before_serving.due_tasks(model, machine, plan.Plan.blank(machine, model.shapes))
        tasks = [task for task in tasks if task in needed + optional]
    return [(every[task.index], task.route) for task in tasks if every[task.index].phase == cases.EVERY_OPTION]


def argument_mutants(op, cases):
    """fault -> the cases that pass the argument, each with the fault planted"""
    passed = [arguments.leaves(case.arguments("meta")) for case in cases]
    fields = {name for one in passed for name, value in one.items() if "." in name and value is not None}
    whole = inspect.signature(op.function).parameters.keys() - {"route", *(name.partition(".")[0] for name in fields)}
    mutants = {}
    for name in sorted(whole | fields):
        values = [one.get(name) for one in passed]
        planted = [
            (f"{op.name}: {name} {fault}", replace(case, op=arguments.with_fault(op, name, spoil)))
            for case, value in zip(cases, values, strict=True)
            for fault, spoil in arguments.faults_of(op, name, value, values)
        ]
        for fault, case in planted:
            mutants.setdefault(fault, []).append(case)
        if not planted:
            mutants[f"{op.name}: {name} never passed"] = []
    return mutants


def mutate_arguments(op):
    """A sound route with a wrong argument stands for a kernel that misreads it. The torch route is the quickest."""
    # The interpreter has no bfloat16, so here the check before serving has no cases in it.
    for checker, dtype, due in (("before serving", "float16", True), ("doctor", "bfloat16", False)):
        if due and "triton" not in op.routes:
            continue  # Only our own kernels are checked before serving.
        cases = list({id(case): case for case, _ in checks_of(op, dtype, due)}.values())
        assert cases and not any(caught(case, "torch") for case in cases)
        for fault, mutants in argument_mutants(op, cases).items():
            yield f"{fault} ({checker})", next(filter(None, (caught(case, "torch") for case in mutants)), None)


def caught_on(hardware, case, route):
    from sglang_amd_layers import Machine
    from sglang_amd_layers.hardware import machine
    from sglang_amd_layers.routing import op as routing

    machine.assume(Machine(machine.CPU, hardware, interpreted=True))
    routing.adopt(routing.Findings())
    return caught(case, route)


def mutate_branches(ops, names):
    from sglang_amd_layers.hardware.targets import AMD_TARGETS, CPU, H100
    from sglang_amd_layers.kernels.attention import extend

    # On a GPU, the checks' crowd is too large to be split, and their drafts are not. Here the crowd is shrunk.
    extend.MOST_REQUESTS = tl.constexpr(32)
    checks = [check for op in ops for check in checks_of(op, "float16", due_before_serving=True)]
    reaching = {(name, way): [] for name in names for way in (True, False)}
    # Some branches are chosen by the launch config, so GPUs' are interpreted too.
    for hardware in (CPU, replace(H100, compute_units=1), replace(AMD_TARGETS["gfx942"], compute_units=4)):
        for check in checks:
            branches.taken.clear()
            started = time.process_time()
            assert caught_on(hardware, *check) is None, check
            for taken in branches.taken:
                reaching[taken].append((time.process_time() - started, (hardware, *check)))
    for (name, way), timed in reaching.items():
        branches.forced, fault = {name: not way}, f"{name} {f'taken for {not way}' if timed else f'never {way}'}"
        quickest_first = (check for _, check in sorted(timed, key=lambda pair: pair[0]))
        catches = (in_a_fork(lambda check=check: caught_on(*check)) for check in quickest_first)
        yield fault, next(filter(None, catches), None)


def main(part):
    with tempfile.TemporaryDirectory() as folder:
        names = branches.instrument_files(shutil.copytree(ROOT / "sglang_amd_layers", f"{folder}/sglang_amd_layers"))
        sys.path.insert(0, folder)
        from sglang_amd_layers.ops import all_ops

        ops = [op for op in all_ops().values() if op.name == op.checked_as]
        of_arguments = (one for op in ops for one in mutate_arguments(op))
        results = mutate_branches(ops, names) if part == "branches" else of_arguments
        for result in results:
            print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
