"""Makes Markdown tables and a plot from the results of the benchmarks."""

import argparse
import json
import statistics
from pathlib import Path
from typing import Any

Rows = list[dict[str, Any]]
TITLES = {
    "decode": "Decode attention, 32 query heads of 128",
    "decode_other_heads": "Decode attention, other heads",
    "decode_fp8": "Decode attention, FP8 KV cache",
    "decode_wide": "Decode attention, MLA and heads of 512",
    "extend": "Extend attention: requests x new tokens + cached prefix",
    "extend_wide": "Extend attention, MLA and heads of 512",
    "verify": "Attention that verifies drafts: requests x cached tokens",
    "short_turns": "Extend attention, a short turn: new tokens + cached prefix",
    "norm": "RMSNorm",
    "gemm": "Linear",
    "gemm_fp8": "Linear, FP8 weights in 128 x 128 blocks",
    "gemm_int4": "Linear, 4-bit weights in groups of 128, float16",
    "gemm_int4_shapes": "Linear, 4-bit weights in groups of 128, float16, at shapes drawn from published models",
    "gemm_int4_small_groups": "Linear, 4-bit weights in groups of 32, float16",
    "gemm_int4_bfloat16": "Linear, 4-bit weights in groups of 128, bfloat16",
    "gemm_int8": "Linear, 8-bit integer weights in groups of 128, float16",
    "experts_bfloat16": "Qwen3-30B-A3B's experts, bfloat16",
    "experts_int4": "Qwen3-30B-A3B's experts, 4 bits in groups of 128, bfloat16",
    "experts_others": "Experts in other formats",
    "router": "The choice of 8 experts from 128",
}
_NOT_ARMS = ("real", "copy_bytes_per_second", "routing_microseconds")
STOCK = ("stock", "stock_lean")


def table(header: list[str], rows: list[list[Any]]) -> str:
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in [header, ["---"] * len(header), *rows])


def speedups(rows: Rows, *peers: str) -> list[float]:
    """Against the best of `peers`, on each row where one of them ran."""
    times = [row["microseconds"] for row in rows if "triton" in row["microseconds"]]
    return [min(got[peer] for peer in peers if peer in got) / got["triton"] for got in times if got.keys() & peers]


def kernel_section(title: str, rows: Rows, bytes_per_second: float) -> str:
    names = list(dict.fromkeys(name for row in rows for name in row["microseconds"]))
    body = []
    for row in rows:
        times = row["microseconds"]
        share = f"{row['bytes'] / bytes_per_second * 1e6 / next(iter(times.values())):.0%}" if row["bytes"] else ""
        body.append([row["shape"], *(f"{times[name]:.1f}" if name in times else "" for name in names), share])
    header = ["Shape", *names, "Of the limit"]
    if not any(row["bytes"] for row in rows):
        header, body = header[:-1], [line[:-1] for line in body]
    rivals = {"the better stock kernel": STOCK} | {name: (name,) for name in names[1:] if name not in STOCK}
    means = [
        f"{statistics.geometric_mean(ratios):.2f}x {label} (at worst {min(ratios):.2f}x)"
        for label, peers in rivals.items()
        if (ratios := speedups(rows, *peers))
    ]
    summary = f"\n\nGeometric mean of ours: {'; '.join(means)}." if means else ""
    return f"## {title}\n\n{table(header, body)}{summary}"


def _batch_table(arms: dict[str, Any], shapes: list[str]) -> str:
    def cells(got: dict[str, Any]) -> list[str]:
        timed = {one["shape"]: f"{one['prefill_s']:.3f} / {one['decode_step_ms']:.2f}" for one in got["batches"]}
        kv_tokens = f"{got['kv_tokens']:,}" if "kv_tokens" in got else ""
        return [*(timed.get(shape, "") for shape in shapes), f"{got['weights_gib']:.2f}", kv_tokens]

    rows = [[arm, *cells(got)] for arm, got in sorted(arms.items()) if _greedy(_shapes(got)) == _greedy(shapes)]
    return table(["Arm", *shapes, "Weights, GiB", "KV tokens"], rows)


def _greedy(shapes: list[str]) -> tuple[str, ...]:
    """Arms that have the same of these share a table. llama.cpp has no others."""
    return tuple(shape for shape in shapes if not shape.endswith("sampled"))


def _shapes(arm: dict[str, Any]) -> list[str]:
    return [batch["shape"] for batch in arm["batches"]]


def serving_sections(arms: dict[str, Any], title: str = "Server") -> str:
    shapes: dict[tuple[str, ...], list[str]] = {}
    for timed in map(_shapes, arms.values()):
        shapes[_greedy(timed)] = max(shapes.get(_greedy(timed), []), timed, key=len)
    client = [
        (arm, lengths, metrics) for arm, got in arms.items() for lengths, metrics in got.get("client", {}).items()
    ]
    tables = (_batch_table(arms, timed) for timed in shapes.values())
    text = "\n\n".join([f"## {title}: prefill in s / decode step in ms", *tables])
    if client:
        rows = [[arm, lengths, *metrics.values()] for arm, lengths, metrics in client]
        text += "\n\n## Server, by SGLang's client at 64 requests in flight\n\n" + table(
            ["Arm", "Lengths", *client[0][2]], rows
        )
    return text


def speculation_sections(results: dict[str, Any], title: str = "Speculation") -> str:
    timed = {arm: rows for arm, rows in results.items() if arm not in (*TITLES, *_NOT_ARMS)}
    shapes = list(dict.fromkeys(row["shape"] for rows in timed.values() for row in rows))
    cells: dict[tuple[str, Any], dict[str, str]] = {}
    for arm, rows in timed.items():
        for row in rows:
            cells.setdefault((arm, row["acceptance"] or ""), {})[row["shape"]] = f"{row['token_ms']:.2f}"
    body = [[*labels, *(got.get(shape, "") for shape in shapes)] for labels, got in cells.items()]
    sections = [f"## {title}: ms a token\n\n{table(['Arm', 'Simulated acceptance', *shapes], body)}"] * bool(body)
    for model, arms in results.get("real", {}).items():
        body = [
            [arm, *("{tokens_a_second:.0f} / {tokens_a_step:.2f}".format(**got) for got in kinds.values())]
            for arm, kinds in arms.items()
        ]
        sections.append(f"## {model}: tokens a second / tokens a step\n\n{table(['Arm', *arms['plain']], body)}")
    return "\n\n".join(sections)


def gguf_sections(results: dict[str, Any]) -> list[str]:
    servers = {arm: got for arm, got in results.items() if "batches" in got}
    speculating = {arm: rows for arm, rows in results.items() if arm not in servers}
    return [serving_sections(servers, "GGUF files"), speculation_sections(speculating, "GGUF files, speculation")]


def plot(kernels: dict[str, Any], path: Path) -> None:
    import matplotlib.pyplot as plt

    rows = (kernels["results"]["decode"] + kernels["results"]["extend"])[::-1]
    figure, axes = plt.subplots(figsize=(8, 7), layout="constrained")
    for offset, label, peers in ((0.2, "SGLang's better Triton kernel", STOCK), (-0.2, "FlashInfer", ("flashinfer",))):
        if len(ratios := speedups(rows, *peers)) == len(rows):
            axes.barh([index + offset for index in range(len(rows))], ratios, 0.4, label=f"against {label}")
    axes.set_yticks(range(len(rows)), [("decode " if row["bytes"] else "extend ") + row["shape"] for row in rows])
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xlabel="speed-up of our kernel", title=kernels["device"])
    figure.legend(loc="outside lower center", ncols=2)
    figure.savefig(path, dpi=80)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmark.report", description=__doc__)
    parser.add_argument("kernels", type=Path)
    parser.add_argument("serving", type=Path)
    parser.add_argument("--speculation", type=Path, help="its results, which may include grids of kernels")
    parser.add_argument("--gguf", type=Path, help="the results of our servers and of llama.cpp on the same files")
    parser.add_argument("--plot", type=Path)
    parser.add_argument("--terabytes-per-second", type=float, help="the limit; by default, that of the measured copy")
    args = parser.parse_args()
    kernels, serving = (json.loads(path.read_text()) for path in (args.kernels, args.serving))
    speculation = json.loads(args.speculation.read_text())["results"] if args.speculation else {}
    results = speculation | kernels["results"]
    limit = args.terabytes_per_second * 1e12 if args.terabytes_per_second else results["copy_bytes_per_second"]
    versions = ", ".join(f"{name} {version}" for name, version in kernels["versions"].items() if version)
    print("# Benchmark results\n")
    print("Made by `python -m benchmark.report`. Read the [method](../../docs/results/performance.md).")
    print(f"{kernels['device']}, routed as {kernels['routed_as']}; {versions}.")
    print(f"Kernel times are in microseconds, and `triton` is ours. The limit is {limit / 1e12:.2f} TB/s.\n")
    sections = [kernel_section(title, results[grid], limit) for grid, title in TITLES.items() if grid in results]
    routing = table(["Op", "Microseconds"], [list(item) for item in results["routing_microseconds"].items()])
    print(
        serving_sections(serving["results"]),
        *filter(None, [speculation_sections(speculation)]),
        *(gguf_sections(json.loads(args.gguf.read_text())["results"]) if args.gguf else ()),
        *sections,
        f"## Host time to route a call seen before\n\n{routing}",
        sep="\n\n",
    )
    if args.plot:
        plot(kernels, args.plot)


if __name__ == "__main__":
    main()
