"""PyPI's `aiter`: it imports, and has none of the kernels."""
