"""Compares every architecture that SGLang and transformers share: `python -m tests.agreement.sweep [architecture...]`.

It stores what it finds in results.json, for the CPU or, on a simulated GPU, for a GPU. From both it writes the
manual's table and the list of configs that need no comparison on a user's machine.
"""

import json
import multiprocessing
import os
import pickle
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from queue import Empty, SimpleQueue

from sglang_amd_layers.agreement.coverage import comparable_architectures, likeness
from sglang_amd_layers.agreement.result import AGREES, DIFFERS
from sglang_amd_layers.plugin.dry_run import comparer
from sglang_amd_layers.preflight.comparison import environment
from sglang_amd_layers.settings import DESCRIBING, ENABLE, SKIP_CHECK
from sglang_amd_layers.utils.processes import private_stdout
from tests.agreement import cases, table
from tests.support import ROOT

RESULTS = ROOT / "tests" / "agreement" / "results.json"
DEVICE = "gpu" if os.environ.get("REHEARSE_ARCH") else "cpu"


def without_the_repairs():
    from sglang_amd_layers.fixes.architectures import configs, modules
    from sglang_amd_layers.layers.checkpoint import repairs

    configs.mend = lambda config: None
    configs.KNOW_ONLY_OLDER_ROPE_KEYS.clear()
    modules._REPAIRS.clear()
    repairs._REPAIRS.clear()


def shared_architectures(reference):
    from sglang.srt.models.registry import ModelRegistry

    return sorted(comparable_architectures() & set(ModelRegistry.get_supported_archs()))


def _on_a_gpu(first):
    """A process that has seen a GPU cannot fork, so each miniature's loads SGLang for itself."""
    comparer.load_sglang()
    if first:
        first()


def compare_config(reference, config, first=None):
    return comparer.compare(config, reference, partial(_on_a_gpu, first) if DEVICE == "gpu" else first)


def compare_cases(reference, architecture, names=None):
    """The options are tried only where the default agrees."""
    found = {}
    for name, config in reference.submit(cases.cases_of, architecture).result().items():
        if names and name not in names:
            continue
        result = compare_config(reference, config)
        found[name] = {
            "status": result.status,
            "why": result.why.partition(",")[0] if result.status == DIFFERS else result.why,
            "error": result.error and float(f"{result.error:.1e}"),
        }
        if result.status in (AGREES, DIFFERS):
            found[name]["likeness"] = reference.submit(likeness, config).result()
        if name == cases.DEFAULT and result.status != AGREES:
            break
        if name == cases.DEFAULT and not names:
            found[name]["is_repaired"] = compare_config(reference, config, without_the_repairs).status != AGREES
    return found


def _serve():
    replies, reference = private_stdout(), comparer.reference_process()
    if DEVICE == "cpu":
        comparer.load_sglang()
    else:
        comparer.forked = partial(ProcessPoolExecutor, 1, multiprocessing.get_context("spawn"))
    while sys.stdin.buffer.peek(1):
        function, arguments = pickle.load(sys.stdin.buffer)
        pickle.dump(function(reference, *arguments), replies.buffer)
        replies.flush()
    reference.shutdown()


@contextmanager
def comparing():
    """Yields `call(one of the functions above, its arguments)`, which all share one import of SGLang."""
    env = os.environ | {ENABLE: "1", DESCRIBING: "1", SKIP_CHECK: "1"} if DEVICE == "gpu" else environment()
    command = [sys.executable, "-c", "from tests.agreement.sweep import _serve; _serve()"]
    with subprocess.Popen(command, cwd=ROOT, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:

        def call(function, *arguments):
            pickle.dump((function, arguments), process.stdin)
            process.stdin.flush()
            return pickle.load(process.stdout)

        yield call


def stored():
    return json.loads(RESULTS.read_text())


def sweep(architectures):
    results, waiting = stored(), SimpleQueue()
    if not architectures and DEVICE == "cpu":
        with comparing() as call:
            architectures = call(shared_architectures)
    architectures = architectures or list(results)
    for architecture in architectures:
        waiting.put(architecture)

    def work():
        with comparing() as call:
            while True:
                try:
                    architecture = waiting.get_nowait()
                except Empty:
                    return
                # A GPU gets the options only of what a CPU cannot run.
                on_the_cpu = results.get(architecture, {}).get("cpu", {}).get(cases.DEFAULT, {})
                names = [cases.DEFAULT] if DEVICE == "gpu" and on_the_cpu.get("status") == AGREES else None
                results.setdefault(architecture, {})[DEVICE] = call(compare_cases, architecture, names)
                RESULTS.write_text(json.dumps(dict(sorted(results.items())), indent=1) + "\n")

    workers = min(os.cpu_count(), len(architectures), 15)
    with ThreadPoolExecutor(workers) as threads:
        for worker in [threads.submit(work) for _ in range(workers)]:
            worker.result()
    table.write(dict(sorted(results.items())))


if __name__ == "__main__":
    # By name, so that its functions can be pickled.
    from tests.agreement.sweep import sweep

    sweep(sys.argv[1:])
