"""Options that several commands share."""

import math
import shlex
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from ..errors import UserError
from ..gguf_file.source import is_gguf
from ..models.config_file import check_limits, read_config
from ..server.flags import FlagParser, read_flags
from ..server.spellings import current_spellings, spellings
from ..settings import API_KEY, SPECULATE_FLAG

if TYPE_CHECKING:
    from ..hardware.machine import Machine
    from ..preflight.description import Description

MODEL_HELP = "A model's folder, its config.json, a GGUF file, or its name on the Hugging Face Hub."
Model = Annotated[str, Option(help=MODEL_HELP)]
Arch = Annotated[str | None, Option(help="A GPU that you need not have, such as gfx1201 or MI300X.")]
Aiter = Annotated[bool, Option(help="With --arch gfx942 or gfx950: whether AITER is installed there.")]
MemoryGib = Annotated[float | None, Option(help="One GPU's memory. By default, that of the card named or found.")]
TrustRemoteCode = Annotated[bool, Option("--trust-remote-code", help="As you pass it to SGLang.")]
TpSize = Annotated[int, Option("--tp-size", "--tp", "--tensor-parallel-size", min=1, help="Tensor-parallel size.")]
Dtype = Annotated[str, Option(help="As you pass it to SGLang.")]
Quantization = Annotated[str | None, Option(help="As you pass it to SGLang.")]
Speculate = Annotated[bool, Option(SPECULATE_FLAG, help="Count the draft that this flag gives a server.")]
Draft = Annotated[str | None, Option("--speculative-draft-model-path", help="A draft model. It implies --speculate.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object instead.")]
Host = Annotated[str, Option(help="The server's host.")]
Port = Annotated[int, Option(min=1, max=65535, help="The server's port.")]
ApiKey = Annotated[str | None, Option(help=f"The server's key. By default, from {API_KEY}.")]
DataPath = Annotated[Path | None, Option(help="GSM8K's test.jsonl. By default it is downloaded once.")]
NumQuestions = Annotated[int, Option(min=1, help="How many questions to ask, from the first.")]
NumShots = Annotated[int, Option(min=0, help="How many of the first problems are shown as examples.")]
MaxNewTokens = Annotated[int, Option(min=1, help="The longest answer.")]
Parallel = Annotated[int, Option(min=1, help="Requests in flight.")]
Timeout = Annotated[float, Option(min=0.01, help="Seconds for one attempt at a request.")]
StopAtNewQuestion = Annotated[
    bool, Option("--stop-at-new-question", help='For reasoning models: do not end a reply at any word "Question".')
]
MinAccuracy = Annotated[float | None, Option(min=0, max=1, help="The floor for the classic score.")]


def machine_for(arch: str | None, aiter: bool) -> "Machine":
    from ..hardware.machine import Machine
    from ..hardware.targets import target_typed
    from ..settings import USE_AITER, switch

    if arch is None:
        return Machine.detect()
    target = target_typed(arch)
    # Any AITER that SGLang 1.0 works with is newer than this.
    machine = Machine.for_arch(target.name, {"aiter": "0.1.20"} if aiter and target.suits_aiter else {})
    if switch(USE_AITER) is False and machine.libraries:
        return replace(machine, libraries={}, unusable={"aiter": f"{USE_AITER} is off"})
    return machine


def description_of(
    model: str, flags: list[str], machine: "Machine", arch: str | None = None, memory_gib: float | None = None
) -> "Description":
    from ..hardware.targets import card_memory_gib
    from ..preflight.ask import describe
    from ..preflight.description import Request

    if memory_gib is not None and not 0 < memory_gib < math.inf:
        raise UserError(f"--memory-gib is {memory_gib:g}. Give one GPU's memory in GiB, such as 24.")
    return describe(Request(model, machine, flags, memory_gib=memory_gib or card_memory_gib(arch or "")))


def model_flags(
    model: str, tp_size: int, dtype: str, kv_cache_dtype: str, quantization: str | None, trust_remote_code: bool
) -> list[str]:
    """As SGLang takes them. Mistakes that need no SGLang to see are refused at once."""
    from ..models.model import check_dtypes

    check_dtypes(dtype, kv_cache_dtype)
    if not is_gguf(model):
        read_config(model)
    flags = [f"--tp-size={tp_size}", f"--dtype={dtype.lower()}", f"--kv-cache-dtype={kv_cache_dtype.lower()}"]
    flags += [f"--quantization={quantization.lower()}"] if quantization else []
    return flags + ["--trust-remote-code"] * trust_remote_code


class SglangFlags:
    """A model and SGLang's flags."""

    def __init__(self, words: list[str]) -> None:
        if words and not words[0].startswith("-"):
            words = ["--model-path", *words]
        parser = FlagParser()
        parser.add_argument("--model-path", "--model")
        named, self.flags = parser.parse_known_args(words)
        if not named.model_path:
            raise UserError("Name the model first, as in `Qwen/Qwen3-8B --port 9000`, or pass it as --model-path.")
        self.model: str = named.model_path
        self.spelled_out = current_spellings(self.flags)
        self.read = read_flags(self.spelled_out)
        check_limits(self.model, self.read.revision)

    @property
    def rewrites(self) -> list[str]:
        """A line for each flag that had an older spelling."""
        changed = ((shlex.join(typed), shlex.join(now)) for typed, now in spellings(self.flags) if typed != now)
        return [f"For SGLang 1.0, {old} {f'became {new}' if new else 'was left out'}." for old, new in changed]
