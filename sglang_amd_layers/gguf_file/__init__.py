"""Reads a GGUF file as the checkpoint that it was converted from.

`source` finds the file, `header` reads it, and `ollama` translates what that program writes in its own way. `folder`
then writes what SGLang expects beside a checkpoint, from `config` and `tokenizer`. `tensors` undoes what the converter
did to the weights, `weights` reads them, and `repack` lays them out for our kernels.
"""
