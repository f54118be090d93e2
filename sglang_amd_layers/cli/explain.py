from typing import TYPE_CHECKING

import typer

from . import options
from .output import print_json, print_table

if TYPE_CHECKING:
    from ..checks.model import ModelShapes
    from ..checks.outlook import Layer
    from ..machine import Machine


def layers_of(shapes: "ModelShapes", machine: "Machine") -> list["Layer"]:
    """For a machine that is really here, its stored plan counts."""
    from ..checks import plan
    from ..checks.outlook import outlook
    from ..routing import adopt

    if machine.device_name:
        adopt(plan.load(machine, shapes).findings)
    return outlook(shapes, machine)


def describe(machine: "Machine") -> str:
    target = machine.target
    libraries = f"with {' and '.join(machine.libraries)}" if machine.libraries else "without AITER"
    return f"{target.name} ({target.family}), {libraries}"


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

    print_table(["layer", "decode", "prefill", "limit at", "evidence"], map(row, layers))


def _print_reasons(layers: list["Layer"]) -> None:
    reasons: dict[tuple[str, str], dict[str, None]] = {}
    for layer in layers:
        for choice in (layer.decode, layer.prefill):
            for route, why in choice.rejected.items():
                reasons.setdefault((f"not {route}", why), {})[layer.name] = None
            if choice.route == "stock":
                reasons.setdefault(("stock", choice.why), {})[layer.name] = None
    for (route, why), names in reasons.items():
        typer.echo(f"{route}: {why}\n    {', '.join(names)}")


def explain(
    model: options.Model, arch: options.Arch = None, aiter: options.Aiter = True, tp_size: options.TpSize = 1,
    dtype: options.Dtype = "auto", kv_cache_dtype: options.Dtype = "auto", quantization: options.Quantization = None,
    json: options.Json = False,
) -> None:  # fmt: skip
    """Show each layer's route, the routes refused and why, from the model's config alone."""
    from ..checks.model import ModelShapes

    shapes = ModelShapes.load(model, tp_size, dtype, kv_cache_dtype, quantization)
    machine = options.machine_for(arch, aiter)
    layers = layers_of(shapes, machine)
    if json:
        return print_json(
            {
                "format": 1,
                "model": model,
                "target": machine.target.name,
                "libraries": list(machine.libraries),
                "shapes": shapes,
                "layers": layers,
            }
        )
    typer.echo(f"{model} on {describe(machine)}, {shapes.dtype}, tensor parallel {tp_size}\n")
    print_layers(layers)
    typer.echo("\nlimit at: the tokens in one batch from which a GEMM is split, or in a KV pool too large for AITER.\n")
    _print_reasons(layers)
