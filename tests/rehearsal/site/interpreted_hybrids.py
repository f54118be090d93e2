"""What SGLang's linear-attention kernels need of a host in order to run under Triton's interpreter."""

import inspect
from contextlib import nullcontext


def no_device_to_switch_to(utils):
    utils.custom_device_ctx = lambda index: nullcontext()


def late_bound_math(op):
    """The interpreter swaps the members of `triton.language` at each launch, and misses aliases of them."""
    for name in ("exp", "exp2", "log", "log2"):
        setattr(op, name, lambda x, name=name: getattr(op.tl, name)(x))


def plain_tanh(libdevice):
    """The interpreter has none of the functions of a GPU's own library."""
    import triton.language as tl

    libdevice.tanh = lambda x: 2 / (1 + tl.exp(-2 * x)) - 1


class Counter(int):
    def to(self, dtype):
        return self


def castable_counters(module):
    """A compiled loop's counter is a tensor, and the interpreter's an int."""
    module.range = lambda *bounds: map(Counter, range(*bounds))


def triton_convolution(module):
    module.CausalConv1dOp.forward_native = module.CausalConv1dOp.forward_triton


def nothing_to_pin(torch):
    torch.Tensor.pin_memory = lambda tensor: tensor


def states_are_saved_in_decode(mamba_hook):
    mamba_hook._platform_supports_mamba_cache_extra_buffer = lambda: True


def states_are_committed_on_any_device(module):
    source = inspect.getsource(module).replace("not (dst.is_cuda or dst.is_xpu) or ", "")
    exec(compile(source, module.__file__, "exec"), vars(module))


def no_refusal(linear_attention):
    linear_attention._cpu_refusal = lambda built: None


PATCHES = {
    "torch": nothing_to_pin,
    "sglang_amd_layers.layers.attention.linear_attention": no_refusal,
    "sglang.srt.arg_groups.mamba_hook": states_are_saved_in_decode,
    "sglang.kernels.ops.activation.softcap": lambda softcap: plain_tanh(softcap.libdevice),
    "sglang.kernels.ops.attention.fla.utils": no_device_to_switch_to,
    "sglang.kernels.ops.attention.fla.op": late_bound_math,
    "sglang.kernels.ops.attention.fla.chunk_delta_h": castable_counters,
    "sglang.kernels.ops.mamba.causal_conv1d_triton": triton_convolution,
    "sglang.kernels.ops.mamba.mamba_state_scatter_triton": states_are_committed_on_any_device,
}
