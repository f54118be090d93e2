import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..errors import one_line
from ..utils.markdown import as_text, table
from ..utils.redaction import anonymous
from . import options
from .doctor import check_routes, compared, conclusion, findings_of
from .output import new_folder, progress_bar, save_and_print

if TYPE_CHECKING:
    from ..hardware.machine import Machine
    from ..models.model import Model

# The rest is kept for the timings.
_SHARE_FOR_CHECKS = 0.7
_COLUMNS = {"triton": "Ours", "stock": "SGLang", "aiter": "AITER", "flashinfer": "FlashInfer", "torch": "torch"}
_HOW_TO_READ = (
    "Microseconds for one call, by graph replay. SGLang is its own Triton kernels. torch is what stock SGLang uses for "
    "16-bit linear layers, and for the small ops where it has no AITER or sgl_kernel. Memory is the time to move the "
    "call's bytes at that bandwidth, which only the cache can beat. A gap is a route that is absent, does not take "
    "the call, or did not pass."
)


def _timings(model: "Model", machine: "Machine", routes: list[dict[str, Any]], seconds: float) -> list[dict[str, Any]]:
    from ..checks.runner import Timeouts
    from ..checks.speeds import speed_rows, timing_tasks

    passed = {(row["op"], row["library"]) for row in routes if row["status"] == "passed"}
    tasks = timing_tasks(model, machine, passed)
    with progress_bar("Timing routes", len(tasks)) as advance:
        rows = speed_rows(model, machine, tasks, Timeouts(total=seconds), advance)
    return [row | {"not_timed": {name: anonymous(why) for name, why in row["not_timed"].items()}} for row in rows]


def _timing_lines(report: dict[str, Any]) -> list[str]:
    from ..routing.op import library_of

    if not (bandwidth := report["bytes_per_second"]):
        return ["Nothing was timed, since that takes a GPU that works."]

    def cells(row: dict[str, Any]) -> list[object]:
        slowest_first = sorted(row["microseconds"].items(), key=lambda timed: -timed[1])
        best = {library_of(route).partition("_")[0]: microseconds for route, microseconds in slowest_first}
        memory = f"{row['bytes'] / bandwidth * 1e6:.1f}" if row["bytes"] else ""
        layer = row["layer"] + (" + KV write" if (row.get("facts") or {}).get("writes") else "")
        return [layer, row["op"], row["rows"], *(best.get(library, "") for library in _COLUMNS), memory]

    gaps = {f"{row['op']} on {name}: {why}" for row in report["timings"] for name, why in row["not_timed"].items()}
    return [
        f"Measured memory bandwidth: {bandwidth / 1e9:,.0f} GB/s. {_HOW_TO_READ}",
        "",
        *table(["Layer", "Op", "Rows", *_COLUMNS.values(), "Memory"], map(cells, report["timings"])),
        "",
        *(f"- Not timed: {as_text(gap)}" for gap in sorted(gaps)),
    ]


def as_markdown(report: dict[str, Any]) -> str:
    found = report["doctor"]
    routed = f", routed as {found['target']}" if found["target"] != found["hardware"] else ""
    versions = ", ".join(f"{name} {version}" for name, version in found["versions"].items())
    verdict = found["verdict"].sentences if found["verdict"] else []
    model = report["model"] or "none, so layers of usual sizes"
    summary = [f"Model: {model}.", report["conclusion"], *verdict, f"Versions: {versions}.", *report["notes"]]
    checks = ([row[column] for column in ("op", "library", "status", "detail")] for row in found["routes"])
    sections = [
        [f"# {as_text(found['device'])} ({found['hardware']}{routed})"],
        [f"- {as_text(line)}" for line in summary],
        ["## Software"],
        table(["Part", "Found", "Status", "Fix"], (item.values() for item in found["environment"])),
        ["## Checks"],
        table(["Op", "Library", "Status", "Detail"], checks),
        ["## Speed"],
        _timing_lines(report),
    ]
    return "\n\n".join("\n".join(lines).strip() for lines in sections) + "\n"


def report(
    model: Annotated[str | None, typer.Option(help=f"{options.MODEL_HELP} By default, layers for every op.")] = None,
    tp_size: options.TpSize = 1, dtype: options.Dtype = "auto", kv_cache_dtype: options.Dtype = "auto",
    quantization: options.Quantization = None, trust_remote_code: options.TrustRemoteCode = False,
    output: Annotated[Path | None, typer.Option(help="A new folder for the two files.")] = None,
    time_limit: Annotated[float, typer.Option(min=1, help="Seconds after which the rest is left undone.")] = 540,
    json: options.Json = False,
) -> None:  # fmt: skip
    """Check and time every route on this GPU, and write a report to share. Exits 0 whatever it finds."""
    started = time.monotonic()
    from ..checks.runner import OUT_OF_TIME, Timeouts
    from ..checks.speeds import sampler
    from ..checks.timing import memory_bandwidth
    from ..hardware.machine import Machine
    from ..models.dense import dense_model
    from ..models.model import FALLBACK_SHAPES

    def seconds_left() -> float:
        return started + time_limit - time.monotonic()

    machine, description = Machine.detect(), None
    flags = options.model_flags(model, tp_size, dtype, kv_cache_dtype, quantization, trust_remote_code) if model else []
    folder = new_folder(output, "amd-report")
    if model:
        description = compared(options.description_of(model, flags, machine), machine, seconds_left() / 4)
    usual = sampler(machine) if machine.hardware.is_gpu else dense_model(FALLBACK_SHAPES, machine)
    checked, notes = (description and description.model) or usual, list[str]()
    routes = check_routes(checked, machine, Timeouts(total=_SHARE_FOR_CHECKS * seconds_left()), notes)
    found = findings_of(machine, description, checked, routes, anonymous)
    bandwidth, timings = None, []
    if machine.hardware.is_gpu:
        try:
            bandwidth = round(memory_bandwidth())
        except RuntimeError as error:  # A GPU that is full or broken is still worth its report.
            notes.append(f"Not even a copy ran on the GPU: {one_line(error)}. Stop any server on it, and try again.")
        else:
            timings = _timings(checked, machine, routes, seconds_left())
    gaps = [row["detail"] for row in routes] + [why for row in timings for why in row["not_timed"].values()]
    if any(gap.startswith(OUT_OF_TIME) for gap in gaps):
        notes.append("Time ran out, as it can while AITER first compiles. For the rest, raise --time-limit.")
    # A folder's name says which model it is. Its place says only whose.
    name = model and (Path(model).expanduser().resolve().name if Path(model).expanduser().exists() else model)
    result = {
        "format": 1,
        "model": name and anonymous(name),
        "flags": flags,
        "conclusion": conclusion(found),
        "doctor": found,
        "bytes_per_second": bandwidth,
        "timings": timings,
        "seconds": round(time.monotonic() - started),
        "notes": [anonymous(note) for note in dict.fromkeys(notes)],
    }
    save_and_print(folder, result, as_markdown(result), json)
    typer.echo(f"To share it, paste {folder / 'report.md'} into an issue, and attach report.json.", err=True)
