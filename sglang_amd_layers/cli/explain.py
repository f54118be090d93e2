from typing import TYPE_CHECKING

import typer

from ..settings import SPECULATE_FLAG
from . import options
from .output import print_json, print_line, print_table

if TYPE_CHECKING:
    from ..hardware.machine import Machine
    from ..models.model import Model
    from ..preflight.description import Description
    from ..preflight.route_table import Layer

_SPLIT_FROM = (
    "split from: a batch of this many tokens is multiplied in parts, since larger calls have gone wrong on AMD.\n"
    "For AITER's attention, it is the size of KV cache from which ours takes over."
)


def layers_of(model: "Model", machine: "Machine", asked_backends: dict[str, str] | None = None) -> list["Layer"]:
    """For a machine that is really here, its stored plan counts."""
    from ..checks import plan
    from ..preflight.route_table import route_table
    from ..routing.op import adopt

    if machine.device_name:
        adopt(plan.load(machine, model).findings)
    return route_table(model, machine, asked_backends)


def describe(machine: "Machine") -> str:
    target = machine.target
    libraries = f"with {' and '.join(machine.libraries)}" if machine.libraries else "without AITER"
    return f"{target.name} ({target.family}), {libraries}"


def print_verdict(description: "Description") -> None:
    from ..preflight.memory import as_flags

    verdict, memory = description.verdict, description.memory_gib
    if not verdict.starts:
        headline = "will not start"
    elif verdict.fits is None:
        headline = "starts, if it fits" + ("" if memory else " (name a card with --arch, or pass --memory-gib)")
    else:
        headline = f"starts, and fits in {memory:.3g} GiB" if verdict.fits else f"does not fit in {memory:.3g} GiB"
    typer.echo(f"Verdict{' (estimated)' if description.estimated and verdict.starts else ''}: {headline}.")
    if verdict.weights_gib:
        pool = f", and a KV cache of {verdict.kv_tokens:,} tokens" if verdict.fits else ""
        typer.echo(f"  On each GPU: {verdict.weights_gib:.2f} GiB of weights{pool}.")
    for why in verdict.sentences:
        typer.echo(f"  {why}")
    if description.budget and verdict.serves:
        typer.echo(f"  The launcher sets {as_flags(description.budget)}.")
    typer.echo()


def print_layers(layers: list["Layer"]) -> None:
    def row(layer: "Layer") -> tuple[str, ...]:
        evidence = " / ".join(dict.fromkeys([layer.decode.evidence, layer.prefill.evidence]))
        return (
            layer.name,
            layer.decode.route,
            layer.prefill.route,
            f"{layer.limit_tokens:,}" if layer.limit_tokens else "",
            evidence,
        )

    print_table(["layer", "decode", "prefill", "split from", "evidence"], map(row, layers))


def _may_become_ours(layer: "Layer") -> bool:
    is_gemm = not layer.routes.keys().isdisjoint(("linear", "lm_head"))
    return is_gemm and layer.decode.route == "torch" and "triton" not in layer.decode.rejected


def _print_reasons(layers: list["Layer"]) -> None:
    reasons: dict[tuple[str, str], dict[str, None]] = {}
    for layer in layers:
        for info in (layer.decode, layer.prefill):
            for route, why in info.rejected.items():
                reasons.setdefault((f"not {route}", why), {})[layer.name] = None
            if info.route == "stock":
                reasons.setdefault(("stock", info.why), {})[layer.name] = None
    for (route, why), names in reasons.items():
        print_line(f"{route}: {why}")
        print_line(f"    {', '.join(names)}")


def explain(
    model: options.Model, arch: options.Arch = None, aiter: options.Aiter = True, tp_size: options.TpSize = 1,
    dtype: options.Dtype = "auto", kv_cache_dtype: options.Dtype = "auto", quantization: options.Quantization = None,
    json: options.Json = False, memory_gib: options.MemoryGib = None,
    trust_remote_code: options.TrustRemoteCode = False, speculate: options.Speculate = False,
    draft: options.Draft = None,
) -> None:  # fmt: skip
    """Say whether a model will start and fit, and show each layer's route. Needs only the model's config."""
    machine = options.machine_for(arch, aiter)
    flags = options.model_flags(model, tp_size, dtype, kv_cache_dtype, quantization, trust_remote_code)
    flags += [SPECULATE_FLAG] if speculate or draft else []
    flags += [f"--speculative-draft-model-path={draft}"] if draft else []
    description = options.description_of(model, flags, machine, arch, memory_gib)
    built = description.model
    layers = layers_of(built, machine) if built else []
    if json:
        return print_json(
            {
                "format": 1,
                "verdict": description.verdict,
                "estimated": description.estimated,
                "budget": description.budget,
                "model": model,
                "target": machine.target.name,
                "libraries": list(machine.libraries),
                "shapes": built and built.shapes,
                "layers": layers,
                "sites": built.sites if built and not description.estimated else [],
            }
        )
    served_as = f", {built.shapes.dtype}" if built else ""
    print_line(f"{model} on {describe(machine)}{served_as}, tensor parallel {tp_size}")
    print_verdict(description)
    if layers:
        print_layers(layers)
        typer.echo(f"\n{_SPLIT_FROM}\n")
        if any("stock" in (layer.decode.route, layer.prefill.route) for layer in layers):
            typer.echo("A stock layer stays on SGLang's own code. That is no promise that it works on this GPU.\n")
        if machine.target.is_gpu and any(_may_become_ours(layer) for layer in layers):
            typer.echo("A server's first start times our GEMM kernel, and uses it where it is clearly faster.\n")
        _print_reasons(layers)
