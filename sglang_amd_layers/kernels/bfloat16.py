"""Has Triton multiply bfloat16 numbers in float32 on RDNA, in every kernel that this process compiles.

Up to 3.8 it takes `v_dot2_bf16_bf16` there. That truncates on RDNA3 and RDNA4, and RDNA2 lacks it, so the compiler
aborts the process. Our kernels have no such product, but SGLang's do, as in the convolution of linear attention.
"""

from functools import cache
from typing import Any

import triton.language as tl


@cache
def multiply_in_float32() -> None:
    from triton.backends.amd.compiler import HIPBackend
    from triton.language.semantic import TritonSemantic

    stock_mul, stock_hash = TritonSemantic.mul, HIPBackend.hash

    def mul(semantic: Any, input: Any, other: Any, sanitize_overflow: bool) -> Any:
        if str(semantic.builder.options.arch).startswith("gfx1"):
            left, right = semantic.binary_op_type_checking_impl(input, other)
            if left.dtype == tl.bfloat16:
                left, right = (semantic.cast(factor, tl.float32) for factor in (left, right))
                return semantic.cast(stock_mul(semantic, left, right, sanitize_overflow), tl.bfloat16)
        return stock_mul(semantic, input, other, sanitize_overflow)

    TritonSemantic.mul = mul
    # Otherwise Triton's cache would hand back a kernel that another process had built without this.
    HIPBackend.hash = lambda backend: f"{stock_hash(backend)}, bfloat16 products in float32"
