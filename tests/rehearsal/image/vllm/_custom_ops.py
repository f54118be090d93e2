import torch


def rms_norm(out, x, weight, eps):
    out.copy_(torch.nn.functional.rms_norm(x.float(), weight.shape, weight.float(), eps))


def fused_add_rms_norm(x, residual, weight, eps):
    """In place, with four arguments. SGLang passes six."""
    rms_norm(x, residual.add_(x), weight, eps)
