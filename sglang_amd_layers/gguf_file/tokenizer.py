"""The tokenizer, the stop tokens and the sampling defaults that a GGUF file describes.

It gives llama.cpp's ids. transformers' own conversion never adds BOS, takes a split that it does not know for GPT-2's,
and cuts up DeepSeek's control tokens, so only its merges for SentencePiece are used.
"""

from typing import Annotated, Any

import msgspec
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers.tokenization_utils_base import generate_merges

from ..errors import UserError, one_line
from .contents import Contents
from .header import AGAIN

_UNKNOWN, _CONTROL, _USER_DEFINED = 2, 3, 4
_SPACE = "\u2581"
# The pieces of the patterns with which the models' own tokenizers split a text.
_ENDINGS, _LEAD, _SPACES = "'s|'t|'re|'ve|'m|'ll|'d", r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = _ENDINGS + r"| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_EAST_ASIAN = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"


def _by_words(digits: int, letters: str = r"\p{L}") -> list[str]:
    return [rf"(?i:{_ENDINGS})|{_LEAD}[{letters}]+|\p{{N}}{{1,{digits}}}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"]


def _by_case(digits: int, ending: str = "") -> list[str]:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return [rf"{words}|\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"]


# tokenizer.ggml.pre -> the patterns that split a text, one after another
_SPLITS = {
    **dict.fromkeys(("llama3", "llama-v3", "llama-bpe", "falcon3", "smaug-bpe", "dbrx", "glm4"), _by_words(3)),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _by_words(1)),
    "qwen35": _by_words(1, r"\p{L}\p{M}"),
    **dict.fromkeys(("tekken", "pixtral"), _by_case(1)),
    "gpt-4o": _by_case(3, f"(?i:{_ENDINGS})?"),
    "gpt-2": [_GPT2],
    **{name: [r"\p{N}", _GPT2] for name in ("smollm", "refact", "starcoder")},
    "deepseek-coder": ["[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _EAST_ASIAN, r"\p{N}"],
    "deepseek-llm": [
        "[\r\n]", "\\s?[\\p{Lu}\\p{Ll}\\p{Lt}&&[^\u10d0-\u10ff]]+",
        "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+", r"\s+\z", _EAST_ASIAN, r"\p{N}+",
    ],
    "deepseek-v3": [
        r"\p{N}{1,3}", "[\u4e00-\u9fa5\u3040-\u30ff]+",
        r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
    ],
}  # fmt: skip
# These take a word that is in the vocabulary whole, and begin with BOS unless the file says otherwise.
_AS_LLAMA3 = ("llama3", "llama-v3", "llama-bpe", "falcon3", "tekken", "pixtral")
# A file has room for few stop tokens, and llama.cpp knows the others by their text.
_STOPS = (
    "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<end_of_turn>", "<eos>", "<turn|>",
    "<|tool_response>", "<|return|>", "<|call|>", "<|end|>", "<|EOT|>",
)  # fmt: skip
_SAMPLING = {"temp": "temperature", "top_p": "top_p", "min_p": "min_p", "penalty_repeat": "repetition_penalty"}
_SPECIAL = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}


def _tokens(file: Contents) -> list[str]:
    return file.get("tokenizer.ggml.tokens", list[str])


def _per_token(file: Contents, key: str, kind: Any) -> list[Any]:
    count = len(_tokens(file))
    return file.get(f"tokenizer.ggml.{key}", Annotated[list[kind], msgspec.Meta(min_length=count, max_length=count)])


def _id_type(file: Contents) -> Any:
    return Annotated[int, msgspec.Meta(ge=0, lt=len(file.metadata["tokenizer.ggml.tokens"]))]


def _id(file: Contents, name: str) -> int | None:
    return file.get(f"tokenizer.ggml.{name}_token_id", _id_type(file), None)


def _merges(file: Contents) -> list[tuple[str, str]]:
    """A merge may begin with the space that also parts its halves."""
    halves = ((merge[:1], merge[1:].partition(" ")) for merge in file.get("tokenizer.ggml.merges", list[str]))
    return [(first + left, right) for first, (left, _, right) in halves]


def _byte_level(file: Contents, vocabulary: dict[str, int]) -> Tokenizer:
    if (split := file.get("tokenizer.ggml.pre", str, "none named")) not in _SPLITS:
        raise UserError(
            f"{file.name} splits text in a way that is not known here ({split[:64]}). Use a newer conversion of the "
            "model, or name its tokenizer with --tokenizer-path."
        )
    tokenizer = Tokenizer(models.BPE(vocabulary, _merges(file), ignore_merges=split in (*_AS_LLAMA3, "glm4")))
    steps = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in _SPLITS[split]]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*steps, pre_tokenizers.ByteLevel(False, use_regex=False)])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentence_piece(file: Contents, vocabulary: dict[str, int], is_gemma4: bool) -> Tokenizer:
    if is_gemma4:
        merges = _merges(file)
    else:
        merges = generate_merges(vocabulary, dict(zip(_tokens(file), _per_token(file, "scores", float), strict=True)))
    unknown = None if (index := _id(file, "unknown")) is None else _tokens(file)[index]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token=unknown, byte_fallback=True))
    adds_a_space = file.get("tokenizer.ggml.add_space_prefix", bool, not is_gemma4)
    spelling = [*[normalizers.Prepend(_SPACE)] * adds_a_space, normalizers.Replace(" ", _SPACE)]
    reading = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.normalizer = normalizers.Sequence(spelling)
    tokenizer.decoder = decoders.Sequence(reading + [decoders.Strip(" ", 1, 0)] * adds_a_space)
    return tokenizer


def _adds_bos(file: Contents) -> bool:
    kind, split = file.get("tokenizer.ggml.model", str), file.get("tokenizer.ggml.pre", str, "")
    # The first files of Gemma 4 say that it takes none, and llama.cpp overrules them.
    return kind == "gemma4" or file.get("tokenizer.ggml.add_bos_token", bool, kind == "llama" or split in _AS_LLAMA3)


def tokenizer_of(file: Contents) -> Tokenizer:
    kind, tokens = file.get("tokenizer.ggml.model", str), _tokens(file)
    if kind not in ("gpt2", "llama", "gemma4"):
        raise UserError(
            f"{file.name} has a tokenizer of a kind that is not read here ({kind[:64]}). Name the model's own with "
            "--tokenizer-path."
        )
    vocabulary = {token: index for index, token in enumerate(tokens)}
    try:
        tokenizer = (
            _byte_level(file, vocabulary) if kind == "gpt2" else _sentence_piece(file, vocabulary, kind == "gemma4")
        )
    except UserError:
        raise
    except Exception as error:  # The library raises nothing more exact.
        raise UserError(f"The tokenizer in {file.name} is damaged ({one_line(error)}). {AGAIN}") from error
    # Converters have marked some tokens that end a turn as plain ones.
    types = dict(zip(tokens, _per_token(file, "token_type", int), strict=True))
    types |= {tokens[index]: _CONTROL for index in stop_tokens(file) if types[tokens[index]] != _USER_DEFINED}
    whole = {token: type for token, type in types.items() if type in (_UNKNOWN, _CONTROL, _USER_DEFINED)}
    tokenizer.add_tokens(
        [AddedToken(token, normalized=False, special=type != _USER_DEFINED) for token, type in whole.items()]
    )
    if _adds_bos(file) and (bos := _id(file, "bos")) is not None:
        first = {"id": "first", "ids": [bos], "tokens": [tokens[bos]]}
        tokenizer.post_processor = processors.TemplateProcessing("first $A", "first $A first:1 $B:1", [first])
    return tokenizer


def stop_tokens(file: Contents) -> list[int]:
    tokens = _tokens(file)
    # In gpt-oss's format, which has <|return|>, <|end|> parts the messages of one turn.
    known = {*_STOPS} - ({"<|end|>"} if "<|return|>" in tokens else set())
    named = [index for name in ("eos", "eot", "eom") if (index := _id(file, name)) is not None]
    named += file.get("tokenizer.ggml.eos_token_ids", list[_id_type(file)], [])  # type: ignore[misc]
    return list(dict.fromkeys(named + [index for index, token in enumerate(tokens) if token in known]))


def tokenizer_config(file: Contents) -> dict[str, Any]:
    tokens = _tokens(file)
    special = {key: tokens[index] for name, key in _SPECIAL.items() if (index := _id(file, name)) is not None}
    template = file.get("tokenizer.chat_template", str, None)
    found = {"tokenizer_class": "TokenizersBackend", "clean_up_tokenization_spaces": False, **special}
    return found | ({"chat_template": template} if template else {})


def generation_config(file: Contents) -> dict[str, Any]:
    stored = {name: file.get(f"general.sampling.{key}", float, None) for key, name in _SAMPLING.items()}
    sampling = {name: round(value, 6) for name, value in stored.items() if value is not None}
    # To llama.cpp, a top-k of 0 means none.
    if (top_k := file.get("general.sampling.top_k", int, 0)) > 0:
        sampling["top_k"] = top_k
    return {"eos_token_id": stop_tokens(file)} | sampling | ({"do_sample": True} if sampling else {})
