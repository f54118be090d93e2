"""Fills in and checks SGLang's arguments, once, in the launcher. Every rank inherits what is decided here."""

import json
import logging
import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from sglang.srt.arg_groups.model_override_base import resolving_view
from sglang.srt.arg_groups.overrides import declare_resolution

from ..checks import defaults, plan, quick
from ..checks.environment import NO_DEVICE
from ..checks.model import FALLBACK_SHAPES, ModelShapes
from ..errors import UserError
from ..machine import Machine
from ..routing import Findings, adopt
from ..settings import HOOKS, STOCK, settings
from . import stand_ins, stop_on_failure

logger = logging.getLogger(__name__)

# Stock would fill most of the host's memory with the KV pool.
_CPU_POOL_TOKENS = 32768
_NEEDS_AITER = ("quark", "quark_int4fp8_moe", "quark_mxfp4", "mxfp4")


def _model_shapes(args: Any) -> ModelShapes | None:
    try:
        return ModelShapes.load(
            args.model_path, args.tp_size, args.dtype, args.kv_cache_dtype, args.quantization,
            revision=args.revision, overrides=json.loads(args.json_model_override_args),
        )  # fmt: skip
    except UserError as error:
        # SGLang reads more formats than this does, and has its own error for a model that is really missing.
        logger.info("Checking kernels at generic shapes. %s", error)
        return None


def _refuse_what_cannot_run(args: Any, machine: Machine, shapes: ModelShapes | None) -> None:
    if torch.version.hip and not machine.hardware.is_gpu and args.device != "cpu":
        raise UserError(f"{NO_DEVICE} To serve on the CPU all the same, pass --device cpu.")
    if args.device == "cpu" and machine.hardware.is_gpu:
        raise UserError(
            "To serve on the CPU, hide the GPUs from SGLang too: set CUDA_VISIBLE_DEVICES to an empty string."
        )
    if args.use_ray:
        raise UserError("SGLang's Ray workers load no plugins. Leave --use-ray out.")
    if machine.target.is_amd and args.sampling_backend == "flashinfer":
        raise UserError("--sampling-backend flashinfer needs an NVIDIA GPU. Leave the flag out.")
    if "sgl_kernel" in stand_ins.installed and args.enable_hierarchical_cache:
        raise UserError(stand_ins.needs("--enable-hierarchical-cache", "sgl_kernel"))
    quantization = shapes.quantization if shapes else args.quantization
    if "aiter" in stand_ins.installed and quantization in _NEEDS_AITER:
        raise UserError(stand_ins.needs(f"{quantization} quantization", "aiter"))


def _findings(args: Any, machine: Machine, shapes: ModelShapes) -> Findings:
    if not machine.target.is_gpu or not settings().hooks:
        return Findings()
    found = quick.findings_for_serving(machine, shapes, args.base_gpu_id)
    # A timing picks the route by the number of rows, so a prompt's result would depend on its batch.
    return replace(found, fastest={}, variations={}) if args.enable_deterministic_inference else found


def resolve(server_args: Any, previous: Callable[[Any], None]) -> None:
    with stop_on_failure():
        args, machine = resolving_view(server_args), Machine.detect()
        shapes = _model_shapes(args)
        _refuse_what_cannot_run(args, machine, shapes)
        for asked in (args.attention_backend, args.prefill_attention_backend, args.decode_attention_backend):
            if asked:
                defaults.attention_backend(machine, shapes, asked)
        found = _findings(args, machine, shapes or FALLBACK_SHAPES)
        adopt(found)
        plan.hand_down(found)
        if shapes and shapes.mla:
            # MLA models read their FP8 weights back, in the form that stock leaves them in.
            os.environ[STOCK] = ",".join({*HOOKS} - settings().hooks | {"fp8"})

        chosen: dict[str, Any] = {}
        if args.attention_backend is None:
            chosen["attention_backend"] = defaults.attention_backend(machine, shapes).backend
        if not machine.hardware.is_gpu:
            # An idle scheduler otherwise spins on one of the cores that the model needs.
            chosen |= {
                "device": "cpu",
                "sleep_on_idle": True,
                "max_total_tokens": args.max_total_tokens or _CPU_POOL_TOKENS,
            }
        declare_resolution(server_args, __package__, **{name: value for name, value in chosen.items() if value})
    previous(server_args)
