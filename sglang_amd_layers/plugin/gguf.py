"""What a GGUF file stands for, as SGLang's own arguments."""

from typing import Any

from ..errors import UserError
from ..gguf_file.folder import add_tokenizer, contents_in, folder_of, tokenizer_folder
from ..gguf_file.source import is_gguf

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
            # In a request's model, SGLang takes what follows a colon for an adapter.
            "served_model_name": args.served_model_name or args.model_path.replace(":", "-"),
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
