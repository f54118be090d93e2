"""Lets SGLang describe a model for a GPU that is not here. Nothing is ever run this way."""

import os
from importlib import import_module
from types import SimpleNamespace

import torch

from ...hardware.machine import Machine

_CONFIG = "sglang.srt.configs.model_config"
_QUANTIZATION = "sglang.srt.layers.quantization"
# Where SGLang asks if it is on ROCm to choose a layer's scheme, and the answers that ROCm would give.
_ROCM_ANSWERS: dict[str, dict[str, object]] = {
    _CONFIG: {"is_hip": lambda: True},
    f"{_QUANTIZATION}.gptq.gptq": {"is_hip": lambda: True},
    f"{_QUANTIZATION}.quark.quark": {"is_hip": lambda: True},
    f"{_QUANTIZATION}.compressed_tensors.compressed_tensors": {"_is_hip": True},
}


def answer_for(machine: Machine) -> None:
    """Makes SGLang choose each layer's scheme as it would there. `layers.schemes` then judges the choice."""
    os.environ["SGLANG_ROPE_CACHE_FP32"] = "1"
    # A few models ask these of the device as they are built.
    vars(torch.cuda).update(get_device_capability=lambda device=None: (9, 0), Stream=lambda *args, **kwargs: None)
    quantization = import_module(_QUANTIZATION)
    # No AMD GPU is below the compute capability that a scheme asks for, whatever it can really run.
    for config in (quantization.CompressedTensorsConfig, quantization.QuarkConfig):
        config._check_scheme_supported = lambda *args, **kwargs: True
    # It sizes the states that a hybrid keeps to verify a draft by whether it is on a GPU.
    on_a_gpu = SimpleNamespace(is_cuda=not machine.target.is_amd, is_hip=machine.target.is_amd)
    vars(import_module("sglang.srt.mem_cache.kv_cache_configurator"))["get_platform"] = lambda: on_a_gpu
    if machine.target.is_amd:
        quantization.QUANTIZATION_METHODS["gptq"] = quantization.GPTQConfig
        for module, answers in _ROCM_ANSWERS.items():
            vars(import_module(module)).update(answers)
        vars(import_module(_CONFIG))["is_gfx95_supported"] = lambda: machine.target.family == "CDNA4"


def build_mxfp4_anywhere() -> None:
    """SGLang knows the method on gfx950 only. Built all the same, the model is measured, and then refused by name."""
    methods, mxfp4 = import_module(_QUANTIZATION).QUANTIZATION_METHODS, import_module(f"{_QUANTIZATION}.mxfp4")
    if "mxfp4" not in methods:
        methods["mxfp4"] = mxfp4.Mxfp4Config
        vars(mxfp4)["_is_hip"] = False
