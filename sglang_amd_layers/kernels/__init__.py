"""Triton kernels, each with a launcher that only launches, and their plain torch twins in `reference`."""
