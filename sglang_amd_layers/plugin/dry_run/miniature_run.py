"""SGLang's side of the comparison: its own scheduler, stepped in this process, serves a few requests in float32."""

import os
import random
from array import array
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
import triton.language as tl
from sglang.kernels.ops.attention.fla import chunk, chunk_fwd, chunk_intra
from sglang.srt.layers.moe.moe_runner.triton_utils import fused_moe
from sglang.srt.managers.io_struct import TokenizedGenerateReqInput
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.models import llama4
from sglang.srt.runtime_context import SpawnRanks, publish
from sglang.srt.sampling.sampling_params import SamplingParams
from sglang.srt.server_args import PortArgs, ServerArgs
from triton.runtime.autotuner import Autotuner

from ...agreement.miniature import PLAIN_TOKENS
from ...agreement.outputs import Outputs, Served, recording_inputs
from ...hardware.machine import Machine
from ...ops.attention.attention import DECODE, EXTEND
from ...routing.op import Findings, adopt
from .. import arguments

_CHUNK = 64
_NEW_TOKENS = 4
_MAX_STEPS = 32


def _replace_in(user: ModuleType, name: str, **members: Any) -> None:
    """Changes some members of a module, as one other module sees it."""
    real, seen = getattr(user, name), ModuleType(name)
    vars(seen).update(members, __name__=real.__name__, __getattr__=partial(getattr, real))
    # Triton's interpreter looks for its language among a kernel's globals.
    vars(user).update({name: seen, f"_real_{name}": real})


def _keep_float32() -> None:
    os.environ |= {"SGLANG_MAMBA_CONV_DTYPE": "float32", "TRITON_F32_DEFAULT": "ieee"}
    # The delta rule's kernels take float32. Its wrapper asserts that they are not given it, since that is slow.
    _replace_in(chunk, "torch", float32=None)
    chunk_fwd._MERGE_DOT_PRECISION = chunk_intra.SOLVE_TRIL_DOT_PRECISION = tl.constexpr("ieee")
    # These cast to bfloat16 by name.
    _replace_in(chunk_intra, "tl", bfloat16=tl.float32)
    _replace_in(llama4, "torch", bfloat16=torch.float32)
    torch.Tensor.bfloat16 = torch.Tensor.float  # type: ignore[method-assign]
    # The experts' kernel rounds to float16 all that is not bfloat16.
    _replace_in(fused_moe, "tl", float16=tl.float32)


def _scheduler(folder: Path) -> Any:
    _keep_float32()
    # By default torch would listen on a port, for ranks that do not exist.
    os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = (folder / f"ranks-{os.getpid()}").as_uri()
    # Every launch config then ties, and the first is taken untimed.
    Autotuner._bench = lambda *args, **kwargs: [0.0]
    server_args = ServerArgs(
        model_path=str(folder), dtype="float32", skip_tokenizer_init=True, disable_multimodal=True,
        chunked_prefill_size=_CHUNK, max_total_tokens=2048, max_running_requests=4, max_mamba_cache_size=24,
        disable_overlap_schedule=True, disable_cuda_graph=True, log_level="error", random_seed=0,
        mem_fraction_static=0.8,
    )  # fmt: skip
    arguments.choose_defaults(server_args, Machine.detect(), None, {})
    server_args.resolve_once()
    publish(server_args, role="scheduler", ranks=SpawnRanks(world_rank=0, gpu_id=0))
    # Our attention leaves float32 on a GPU to SGLang's kernels, which fail on it for MLA.
    adopt(Findings(disabled={op.name: {"stock": "it is a miniature"} for op in (DECODE, EXTEND)}))
    scheduler = Scheduler(server_args, PortArgs.init_new(server_args))
    # SGLang turns TF32 on for some models.
    torch.set_float32_matmul_precision("highest")
    return scheduler


def _request(prompt: list[int], first_scored: int) -> Any:
    sampling = SamplingParams(temperature=0, max_new_tokens=_NEW_TOKENS, ignore_eos=True)
    sampling.normalize(None)
    return TokenizedGenerateReqInput(
        rid=str(prompt), input_text=None, input_ids=array("q", prompt), input_embeds=None, mm_inputs=None,
        token_type_ids=None, sampling_params=sampling, return_logprob=True, logprob_start_len=first_scored,
        top_logprobs_num=0, token_ids_logprob=list(PLAIN_TOKENS), stream=False,
    )  # fmt: skip


@torch.no_grad()
def _serve(scheduler: Any, kind: str, *prompts: tuple[list[int], int]) -> list[Served]:
    """Each prompt comes with the position from which it is scored. Only what is before may come from the cache."""
    scheduler.process_input_requests([_request(*prompt) for prompt in prompts])
    requests = list(scheduler.waiting_queue)
    assert len(requests) == len(prompts), "SGLang's scheduler turned a request down"
    for _ in range(_MAX_STEPS):
        plan = scheduler.get_next_batch_to_run(running_batch=scheduler.running_batch, last_batch=scheduler.last_batch)
        scheduler.running_batch, scheduler.last_batch = plan.running_batch, plan.batch_to_run
        if not (batch := plan.batch_to_run):
            break
        scheduler.process_batch_result(batch, scheduler.run_batch(batch))
    served = []
    for request, (prompt, first_scored) in zip(requests, prompts, strict=True):
        scores = request.logprob
        rows = [*scores.input_token_ids_logprobs_val[1:], *scores.output_token_ids_logprobs_val]
        logprobs = np.array([torch.as_tensor(row).tolist() for row in rows])
        served.append(Served(kind, [*prompt, *request.output_ids], len(prompt), first_scored, Outputs(logprobs)))
    return served


def run(folder: Path, seed: int) -> list[Served]:
    scheduler, generator = _scheduler(folder), random.Random(seed)

    def fresh(length: int) -> list[int]:
        return generator.choices(PLAIN_TOKENS, k=length)

    with recording_inputs(scheduler.tp_worker.model_runner.model) as inputs:
        (first,) = _serve(scheduler, "a prefill", (fresh(45), 0))
    first.outputs.inputs = inputs
    (long,) = _serve(scheduler, "a prefill in chunks", (fresh(_CHUNK + 27), 0))
    # As a chat goes on, since a recurrent state is cached only where a request or a chunk ended.
    (cached,) = _serve(scheduler, "a prefill after a cached prefix", (long.tokens + fresh(9), len(long.tokens)))
    mixed = _serve(
        scheduler, "a mixed batch", (fresh(3), 0), (first.tokens + fresh(5), len(first.tokens)), (fresh(17), 0)
    )
    return [first, long, cached, *mixed]
