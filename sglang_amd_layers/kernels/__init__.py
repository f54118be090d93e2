"""Triton kernels, each with a launcher that only launches, with a `reference` in plain torch beside them."""
