"""Sends a server requests of many sizes before it listens, so that no user's request waits for a kernel to compile.

The check before serving has compiled ours. SGLang's own small kernels take other forms for other sizes of batch.
"""

import logging
import random
from typing import Any

from sglang.srt.environ import envs

from ..hardware.machine import Machine
from ..layers.base import REPLACE, Hook

logger = logging.getLogger(__name__)

_NAME = "amd_layers"
# (requests, tokens in each). Triton tells apart 1, multiples of 16 and other numbers, and SGLang powers of two.
# The last two are past the prefill graphs: in whole chunks of a hybrid's 64, and in over 1,024 tokens.
_BATCHES = ((1, 1), (1, 16), (1, 23), (1, 40), (2, 50), (3, 30), (5, 20), (16, 9), (1, 576), (2, 515))
_GREEDY = {"temperature": 0}
_SAMPLED = {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "presence_penalty": 1.0}

# That kernel takes another form for almost every mix of sizes, so no warm-up covers it. Its callers then use torch.
NO_SMALL_COPY = Hook("sglang.kernels.ops.memory.small_copy.try_small_copy", REPLACE, lambda targets, sources: False)


async def _generate(manager: Any, prompts: list[list[int]], sampling: dict[str, Any]) -> None:
    from sglang.srt.managers.io_struct import GenerateReqInput

    sampling = sampling | {"max_new_tokens": 3, "ignore_eos": True}
    request = GenerateReqInput(input_ids=prompts, sampling_params=sampling, log_metrics=False)
    try:
        await anext(manager.generate_request(request, None))
    except Exception as refusal:  # Too long a prompt is a ValueError, and a full queue an HTTPException.
        logger.debug("A warm-up request was refused, as a user's would be: %s", refusal)


async def _warm_up(disaggregation_mode: str, manager: Any) -> None:
    draw = random.Random(0)
    # Low ids, since those of images and other special tokens come last.
    tokens = range(min(100, manager.model_config.vocab_size))
    for count, length in _BATCHES:
        prompts = [draw.choices(tokens, k=length) for _ in range(count)]
        await _generate(manager, prompts, _GREEDY)
        # These begin with a cached prefix.
        await _generate(manager, [prompt + draw.choices(tokens, k=min(length, 50)) for prompt in prompts], _SAMPLED)
    await manager.flush_cache(timeout_s=10)


def as_argument(args: Any, machine: Machine, generates: bool) -> str | None:
    """SGLang's --warmups, with ours after the user's. None where ours does not apply."""
    is_elsewhere = args.tokenizer_worker_num > 1 or args.disaggregation_mode != "null" or envs.SGLANG_RUST_SERVER.get()
    if args.skip_server_warmup or is_elsewhere or not (machine.is_rocm and generates):
        return None
    from sglang.srt.entrypoints.warmup import warmup

    warmup(_NAME)(_warm_up)
    return ",".join(filter(None, (args.warmups, _NAME)))
