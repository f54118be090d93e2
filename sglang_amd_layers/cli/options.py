"""Options that several commands share."""

import argparse
import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from ..errors import UserError

if TYPE_CHECKING:
    from ..checks.model import ModelShapes
    from ..machine import Machine

MODEL_HELP = "A model's folder, its config.json, or its name on the Hugging Face Hub."
Model = Annotated[str, Option(help=MODEL_HELP)]
Arch = Annotated[str | None, Option(help="A GPU that you need not have, such as gfx1201 or MI300X.")]
Aiter = Annotated[bool, Option(help="With --arch gfx942 or gfx950: whether AITER is installed there.")]
TpSize = Annotated[int, Option("--tp-size", "--tp", "--tensor-parallel-size", min=1, help="Tensor-parallel size.")]
Dtype = Annotated[str, Option(help="As you pass it to SGLang.")]
Quantization = Annotated[str | None, Option(help="As you pass it to SGLang.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object instead.")]
Host = Annotated[str, Option(help="The server's host.")]
Port = Annotated[int, Option(min=1, max=65535, help="The server's port.")]
DataPath = Annotated[Path | None, Option(help="GSM8K's test.jsonl. By default it is downloaded once.")]
NumQuestions = Annotated[int, Option(min=1, help="How many questions to ask, from the first.")]
NumShots = Annotated[int, Option(min=0, help="How many of the first problems are shown as examples.")]
MaxNewTokens = Annotated[int, Option(min=1, help="The longest answer.")]
Parallel = Annotated[int, Option(min=1, help="Requests in flight.")]
Timeout = Annotated[float, Option(min=0.01, help="Seconds for one attempt at a request.")]
MinAccuracy = Annotated[float | None, Option(min=0, max=1, help="The floor for the classic score.")]


def machine_for(arch: str | None, aiter: bool) -> "Machine":
    from ..machine import Machine
    from ..targets import target_typed

    if arch is None:
        return Machine.detect()
    target = target_typed(arch)
    # Any AITER that SGLang 1.0 works with is newer than this.
    return Machine.for_arch(target.name, {"aiter": "0.1.20"} if aiter and target.suits_aiter else {})


class SglangFlags:
    """A model and SGLang's flags, of which only those that decide routes are read here."""

    def __init__(self, words: list[str]) -> None:
        if words and not words[0].startswith("-"):
            words = ["--model-path", *words]
        model_parser, parser = (
            argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False) for _ in range(2)
        )
        model_parser.add_argument("--model-path", "--model")
        parser.add_argument("--tp-size", "--tp", "--tensor-parallel-size", type=int, default=1)
        for name, default in (
            ("dtype", "auto"),
            ("kv-cache-dtype", "auto"),
            ("quantization", None),
            ("revision", None),
            ("attention-backend", None),
        ):
            parser.add_argument(f"--{name}", default=default)
        parser.add_argument("--json-model-override-args", type=json.loads, default={})
        try:
            named, self.flags = model_parser.parse_known_args(words)
            self.read, _ = parser.parse_known_args(self.flags)
        except argparse.ArgumentError as error:
            raise UserError(str(error)) from None
        if not named.model_path:
            raise UserError("Name the model first, as in `Qwen/Qwen3-8B --port 9000`, or pass it as --model-path.")
        self.model: str = named.model_path

    def shapes(self) -> "ModelShapes":
        from ..checks.model import ModelShapes

        read = self.read
        return ModelShapes.load(
            self.model,
            read.tp_size,
            read.dtype,
            read.kv_cache_dtype,
            read.quantization,
            read.revision,
            read.json_model_override_args,
        )
