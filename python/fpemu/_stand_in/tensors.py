"""Between CUDA tensors and CPU tensors, which share the host's memory."""

from typing import Any

import torch


def on_cpu(tensor: Any) -> Any:
    """The same memory as a CPU tensor. The caller must keep `tensor` alive."""
    if not tensor.is_cuda:
        return tensor
    own = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(
        own.data_ptr(), torch.device("cpu"), own.nbytes()
    )
    alias = torch.empty(0, dtype=tensor.dtype, device="cpu")
    alias.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    torch._C._set_conj(alias, tensor.is_conj())
    torch._C._set_neg(alias, tensor.is_neg())
    return alias


def copy(to: Any, source: Any) -> None:
    """PyTorch's CPU kernels cannot copy some of its narrow types."""
    to, source = on_cpu(to), on_cpu(source)
    if to.dtype == source.dtype and to.element_size() == 1:
        to, source = to.view(torch.uint8), source.view(torch.uint8)
    to.copy_(source)


def on_card(tensor: Any) -> Any:
    """A copy."""
    result = torch.empty_like(tensor, device="cuda")
    copy(result, tensor)
    return result
