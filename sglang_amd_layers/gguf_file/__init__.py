"""Reads a GGUF file as the checkpoint that it was converted from.

`source` finds the file and `header` reads it. `folder` then writes what SGLang expects beside a checkpoint, from
`config` and `tokenizer`. `tensors` undoes what the converter did to the weights, `weights` reads them, and `repack`
lays them out for our kernels.
"""
