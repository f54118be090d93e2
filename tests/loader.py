"""SGLang's own loader and model runner with our hooks, and no HTTP. One process forks for each model."""

import gc
import os
import pickle
import subprocess
import sys
import traceback
from array import array
from contextlib import contextmanager
from dataclasses import dataclass, field

import msgspec
import torch

from sglang_amd_layers.errors import UserError
from sglang_amd_layers.settings import DESCRIBING, ENABLE, SKIP_AUDIT
from sglang_amd_layers.utils.processes import private_stdout
from tests.support import ROOT

# No launcher runs, so nothing describes the model first. Triton's interpreter would take most of the time.
_ENVIRONMENT = {ENABLE: "1", DESCRIBING: "1", "TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}
_FLAGS = ("--skip-tokenizer-init", "--max-total-tokens", "1024", "--max-running-requests", "8", "--log-level", "error")


@dataclass
class Loaded:
    refusal: str | None = None
    crash: str | None = None
    """The traceback of any other error."""
    logprobs: list = field(default_factory=list)
    """Of the token after each prompt."""
    methods: dict = field(default_factory=dict)
    """module -> the class that holds its weight"""
    kv_dtype: torch.dtype | None = None
    seconds: float = 0.0


def _runner(model, flags, is_only_loaded):
    from sglang.benchmark import model_batch
    from sglang.srt.model_executor.model_runner import ModelRunner
    from sglang.srt.server_args import PortArgs, prepare_server_args

    from sglang_amd_layers.hardware.machine import Machine
    from sglang_amd_layers.plugin import arguments, gguf

    args = prepare_server_args(["--model-path", model, *_FLAGS, *flags])
    args = msgspec.structs.replace(args, **gguf.as_arguments(args))
    arguments.choose_defaults(args, Machine.detect(), None, {})
    args.resolve_once()
    model_batch.get_tokenizer = lambda *args, **kwargs: None
    if is_only_loaded:
        ModelRunner.alloc_memory_pool = ModelRunner.init_attention_backends = lambda runner: None
        ModelRunner.init_cuda_graphs, ModelRunner.max_total_num_tokens = lambda runner: None, 0
    return model_batch._load_rank_model(args, PortArgs.init_new(args), 0, 0, set_cpu_affinity=False)[0]


def _request(index, prompt):
    from sglang.benchmark.model_batch import Req, SamplingParams

    request = Req(index, "", array("q", prompt), SamplingParams(temperature=0, max_new_tokens=1))
    request.full_untruncated_fill_ids, request.extend_end = request.origin_input_ids, len(prompt)
    request.logprob_start_len = -1
    return request


def _load_a_draft(runner, path, algorithm):
    from sglang.srt.configs.device_config import DeviceConfig
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.runtime_context import get_spec

    with get_spec().override(speculative_algorithm=algorithm), runner.model_context():
        config = ModelConfig.from_server_args(runner.server_args, str(path), is_draft_model=True)
        return runner.loader.load_model(model_config=config, device_config=DeviceConfig("cpu"))


def without_the_audit():
    os.environ[SKIP_AUDIT] = "1"


def without_our_repairs():
    from sglang_amd_layers.layers.checkpoint import loading

    loading.loading_what_models_miss = lambda weights, model: weights


def _load(model, flags, prompts, draft, first):
    try:
        if first:
            first()
        bench = _runner(model, flags, is_only_loaded=not prompts)
        runner = bench.torch_runner
        model = _load_a_draft(runner, *draft) if draft else runner.model
        holders = {
            path: getattr(one, "scheme", None) or getattr(one, "quant_method", None)
            for path, one in model.named_modules()
        }
        methods = {path: type(holder).__name__ for path, holder in holders.items() if holder}
        loaded = Loaded(
            methods=methods, kv_dtype=getattr(runner, "kv_cache_dtype", None), seconds=runner.weight_load_time
        )
        if prompts:
            _, logits, _ = bench.extend([_request(index, prompt) for index, prompt in enumerate(prompts)])
            loaded.logprobs = logits.float().log_softmax(-1).tolist()
        return loaded
    except UserError as error:
        return Loaded(refusal=str(error))
    except BaseException:
        return Loaded(crash=traceback.format_exc())


def _serve():
    replies = private_stdout()
    from sglang.srt.plugins import load_plugins

    load_plugins()
    import sglang.benchmark.model_batch  # noqa: F401
    from sglang.srt.models.registry import ModelRegistry

    from sglang_amd_layers.plugin import hooks
    from tests import loader

    hooks.install_for_a_model()
    ModelRegistry.resolve_model_cls(["Qwen3ForCausalLM"])
    gc.freeze()
    while sys.stdin.buffer.peek(1):
        request = pickle.load(sys.stdin.buffer)
        if (child := os.fork()) == 0:
            pickle.dump(loader._load(*request), replies.buffer)
            replies.flush()
            os._exit(0)
        if status := os.waitpid(child, 0)[1]:
            pickle.dump(loader.Loaded(crash=f"ended with status {status}"), replies.buffer)
            replies.flush()


@contextmanager
def loading(**variables):
    """Yields `load(model, *flags, prompts=())`. With no prompts, it stops once the weights are in.

    `draft=(its folder, the algorithm)` loads that too, as a speculating server would. `first` runs before all.
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    command, env = [sys.executable, "-m", __name__], os.environ | _ENVIRONMENT | variables
    with subprocess.Popen(command, cwd=ROOT, env=env, **pipes) as process:

        def load(model, *flags, prompts=(), draft=None, first=None):
            pickle.dump((str(model), flags, prompts, draft, first), process.stdin)
            process.stdin.flush()
            return pickle.load(process.stdout)

        yield load


if __name__ == "__main__":
    _serve()
