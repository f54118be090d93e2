"""What a GGUF file stands for, as SGLang's own arguments."""

from collections.abc import Callable
from typing import Any
from unittest.mock import patch

from sglang.srt.arg_groups import validation_hook

from ..errors import UserError
from ..gguf_file.folder import add_tokenizer, contents_in, folder_of, tokenizer_folder
from ..gguf_file.source import is_gguf
from ..layers.base import AROUND, Hook

_LOAD_FORMATS = ("auto", "gguf")


def as_arguments(args: Any) -> dict[str, Any]:
    """`args` are as typed. Only headers are read."""
    chosen: dict[str, Any] = {}
    if is_gguf(args.model_path):
        if args.quantization not in (None, "gguf") or args.load_format not in _LOAD_FORMATS:
            flag = "--load-format" if args.load_format not in _LOAD_FORMATS else "--quantization"
            raise UserError(f"A GGUF file is served as it is stored. Leave {flag} out.")
        folder = folder_of(args.model_path, args.revision, args.download_dir)
        has_another = args.tokenizer_path not in (None, args.model_path)
        add_tokenizer(folder, is_needed=not (has_another or args.skip_tokenizer_init))
        chosen = {
            "model_path": folder,
            "tokenizer_path": args.tokenizer_path if has_another else tokenizer_folder(folder),
            "served_model_name": args.served_model_name or args.model_path,
            "load_format": "auto",
            "quantization": None,
            "disable_shared_experts_fusion": True,
        }
    elif "gguf" in (args.load_format, args.quantization):
        raise UserError(
            f"{args.model_path} is not in GGUF. Pass a GGUF file's path, or leave the flag that says gguf out."
        )
    if (draft := args.speculative_draft_model_path) and is_gguf(draft):
        chosen["speculative_draft_model_path"] = folder_of(
            draft, args.speculative_draft_model_revision, args.download_dir
        )
        add_tokenizer(chosen["speculative_draft_model_path"], is_needed=False)
    return chosen


def download(args: Any) -> None:
    """Once, before the ranks start. `args` are resolved."""
    for folder in filter(None, (args.model_path, args.speculative_draft_model_path)):
        for part in file.parts if (file := contents_in(folder)) else ():
            part.download(args.download_dir)


def _allow_the_tag(stock: Callable[[Any], None], server_args: Any) -> None:
    """SGLang refuses a colon in a model's name unless that is a URI, though its requests would match either."""
    is_uri = validation_hook.is_runai_obj_uri
    with patch.object(validation_hook, "is_runai_obj_uri", lambda name: is_uri(name) or is_gguf(name)):
        stock(server_args)


HOOK = Hook("sglang.srt.arg_groups.validation_hook.check_server_args", AROUND, _allow_the_tag)
