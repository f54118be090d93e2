"""Refuses a request that would end the server.

An exception in the scheduler or the detokenizer stops every process. Each endpoint's requests reach them through
`TokenizerManager._create_tokenized_object`, where a ValueError is still only an HTTP 400.
"""

from collections.abc import Callable
from typing import Any

from ...errors import one_line
from ...hardware.machine import Machine
from ...layers.base import AROUND, Hook
from .field_types import conform
from .prompts import check_ids, check_media, check_prompt

# For one request. Each is about 100 bytes of Python objects. It admits 20 for each token of a context of a million.
MAX_LOGPROBS = 2**25

_MANAGERS = "sglang.srt.managers"
_TOKENIZER = f"{_MANAGERS}.tokenizer_manager.TokenizerManager"


def _blaming_the_request(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """For SGLang's steps that read nothing but the request, and trip over a malformed one."""
    try:
        return stock(*args, **kwargs)
    except (TypeError, AttributeError, IndexError, OverflowError) as error:
        raise ValueError(
            f"A field of this request is empty, too large or of the wrong type: {one_line(error)}."
        ) from error


def _normalize(stock: Callable[..., None], self: Any) -> None:
    # The loop that hands every reply back reads these too.
    conform(self, scalars_only=True)
    _blaming_the_request(stock, self)


def _check_logprobs(request: Any, length: int, context: int) -> None:
    new_tokens = request.sampling_params.max_new_tokens
    scored = length - request.logprob_start_len if 0 <= request.logprob_start_len < length else 0
    positions = scored + (context - length if new_tokens is None else new_tokens)
    if (asked := positions * (request.top_logprobs_num + len(request.token_ids_logprob or ()))) > MAX_LOGPROBS:
        raise ValueError(
            f"This request asks for up to {asked:,} log-probabilities, and the limit is {MAX_LOGPROBS:,}. "
            "Ask for fewer for each token, or for fewer tokens."
        )


def _check(request: Any, given: Any, manager: Any) -> None:
    config = manager.model_config
    if not manager.is_generation and hasattr(request, "return_logprob"):
        raise ValueError("This server embeds or classifies, and cannot generate. Use /v1/embeddings or /encode.")
    conform(request)
    # SGLang checks these two itself, and takes more than it declares.
    conform(request.sampling_params, but=("logit_bias", "custom_params"))
    if getattr(request, "session_params", None) is not None:
        conform(request.session_params)
    length = check_prompt(request, given, manager)
    check_ids("stop_token_ids", request.sampling_params.stop_token_ids or (), config.token_id_vocab_size)
    if not all(0 <= index < length for index in request.multi_item_delimiter_indices or ()):
        raise ValueError(f"multi_item_delimiter_indices must be positions in the prompt, from 0 to {length - 1}.")
    if getattr(request, "return_logprob", False):
        _check_logprobs(request, length, manager.max_req_len)
    if request.lora_id is not None and not given.lora_path:
        raise ValueError("lora_id is for the server to set. Name the adapter as lora_path.")
    if "is_normalized" in given.sampling_params:
        raise ValueError("is_normalized is for the server to set. Leave it out of sampling_params.")
    if getattr(request, "bidir_prefix_len", -1) >= 0:
        machine = Machine.detect()
        if not (machine.hardware.is_gpu or machine.interpreted):
            raise ValueError("bidir_prefix_len needs a GPU. Leave it out.")


def _before_reading_media(stock: Callable[..., None], self: Any, obj: Any) -> None:
    stock(self, obj)
    check_media(obj, self.model_config)


def _admit(stock: Callable[..., Any], self: Any, obj: Any, *args: Any, **kwargs: Any) -> Any:
    request = _blaming_the_request(stock, self, obj, *args, **kwargs)
    _check(request, obj, self)
    return request


def hooks(machine: Machine) -> list[Hook]:
    return [
        Hook(f"{_MANAGERS}.io_struct.GenerateReqInput.normalize_batch_and_arguments", AROUND, _normalize),
        Hook(f"{_MANAGERS}.io_struct.EmbeddingReqInput.normalize_batch_and_arguments", AROUND, _normalize),
        Hook(f"{_TOKENIZER}._validate_mm_limits", AROUND, _before_reading_media),
        Hook(f"{_TOKENIZER}._validate_one_request", AROUND, _blaming_the_request),
        Hook(f"{_TOKENIZER}._create_tokenized_object", AROUND, _admit),
    ]
