"""Has a model described: by SGLang in a child process, or by estimate where there is no SGLang."""

import logging
import os
import pickle
import subprocess
import sys
from dataclasses import replace

import msgspec
import torch

from ..errors import UserError
from ..gguf_file.folder import BadFile
from ..hardware.environment import sglang_problem, triton_refusal, untested_sglang
from ..hardware.machine import GPU_IN_USE
from ..models.config_file import check_limits
from ..server.flags import read_flags
from ..settings import DESCRIBING, ENABLE
from ..utils.limits import PastLimit
from ..utils.processes import supervised
from .description import Description, Failure, FlagError, Request, refused
from .estimate import estimate
from .memory import GIB

logger = logging.getLogger(__name__)

_CHILD = "sglang_amd_layers.plugin.dry_run.describer"
_LIMITED = ("revision", "speculative_draft_model_path", "json_model_override_args")


def child_environment(request: Request) -> dict[str, str]:
    variables = {**os.environ, ENABLE: "1", DESCRIBING: "1"}
    if request.machine.device_name and request.machine.hardware.is_gpu and torch.cuda.is_available():
        variables[GPU_IN_USE] = str(torch.cuda.current_device())
    # With no GPU in sight SGLang builds the same model on every host.
    hidden = {} if request.machine.device_name else {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}
    return variables | hidden


def _run_child(request: Request) -> tuple[bytes, str]:
    """Its reply and its log. The request goes by pipe, since flags may hold secrets."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with supervised([sys.executable, "-P", "-m", _CHILD], env=child_environment(request), **pipes) as child:
        reply, log = child.communicate(pickle.dumps(request))
    return reply, log.decode(errors="replace").strip() or f"exit code {child.returncode}"


def _with_estimated_routes(refusal: Description, request: Request) -> Description:
    """For a model that SGLang would not build, what it would be like once the cause is mended."""
    try:
        estimated = estimate(request, "")
    except UserError:
        return refusal
    why = [*refusal.verdict.why, "Its weights and routes are estimated from the config's sizes."]
    verdict = replace(refusal.verdict, weights_gib=estimated.verdict.weights_gib, why=why)
    return replace(refusal, verdict=verdict, model=estimated.model, estimated=True)


def _larger_gpus(gib: float) -> list[str]:
    sizes = (torch.cuda.get_device_properties(gpu).total_memory / GIB for gpu in range(torch.cuda.device_count()))
    return [
        f"GPU {gpu} has {size:.0f} GiB: use it with --base-gpu-id {gpu}, or pick it with HIP_VISIBLE_DEVICES."
        for gpu, size in enumerate(sizes)
        if size > gib + 1
    ]


def _refused_at_once(request: Request) -> str | None:
    """A config past a limit, or a GGUF file whose header is refused."""
    fields = request.fields or {}
    # The launcher has parsed its flags, and a command has not.
    given = [f"--{name.replace('_', '-')}={fields[name]}" for name in _LIMITED if fields.get(name)]
    try:
        flags = read_flags([*request.flags, *given])
        check_limits(request.model, flags.revision)
        if flags.speculative_draft_model_path:
            check_limits(flags.speculative_draft_model_path)
    except (PastLimit, BadFile) as error:
        return str(error)
    return None


def describe(request: Request) -> Description:
    """Raises UserError for flags that mean nothing. A model that cannot be served is an answer, not an error."""
    machine = request.machine
    if why := _refused_at_once(request):
        return refused(why)
    if request.memory_gib is None and machine.device_name and machine.hardware.is_gpu:
        total = torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory
        request = replace(request, memory_gib=total / GIB, measures_memory=True)
    if problem := sglang_problem():
        why = triton_refusal(machine) or (untested_sglang() and problem)
        return refused(why) if why else estimate(request, problem)
    reply, log = _run_child(request)
    logger.debug("%s", log)
    if not reply:
        return refused(f"SGLang stopped while building the model: {log.splitlines()[-1]}", certain=False)
    answer = msgspec.json.decode(reply, type=Description | Failure)
    if isinstance(answer, Failure):
        raise (FlagError if answer.is_flag_error else UserError)(answer.message)
    if request.measures_memory and request.memory_gib and answer.verdict.fits is False:
        answer.verdict.why.extend(_larger_gpus(request.memory_gib)[:1])
    return answer if answer.model or request.fields else _with_estimated_routes(answer, request)
