"""Serves a GGUF file. `config` finds each layer's tensors, and the layers that stay packed then read their own.

The rest go through the model's own `load_weights` as floats, where the audit finds any that are missing or unread.
"""
