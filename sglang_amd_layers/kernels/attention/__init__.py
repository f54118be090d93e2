"""Attention over a paged KV cache, and the RoPE and cache write before it."""
