"""Tensors that share memory, such as a decoder's weight that is the encoder's, transposed."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor


def is_plain(tensor: Tensor) -> bool:
    """Whether it is an array with a place in memory for each element, unlike a sparse or expanded one."""
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
        return False
    return all(stride or size < 2 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def ties(tensors: Iterable[Tensor]) -> tuple[set[int], bool]:
    """The ids of those that lie within another, which stands for them; and whether any two overlap.

    Of equal ones the first stands for the rest, and no trainable one lies within a frozen one.
    """
    storages, views, overlap = defaultdict[object, list[Tensor]](list), set[int](), False
    for tensor in tensors:
        if is_plain(tensor) and tensor.numel() and (address := tensor.untyped_storage().data_ptr()):
            storages[tensor.device, address].append(tensor)
    for sharing in storages.values():
        owners: list[tuple[range, bool]] = []
        for tensor in sorted(sharing, key=lambda each: (not each.requires_grad, -each.nbytes)):
            own = _bytes(tensor)
            overlap |= any(own.start < other.stop and other.start < own.stop for other, _ in owners)
            if any(dense and other.start <= own.start and own.stop <= other.stop for other, dense in owners):
                views.add(id(tensor))
            else:
                owners.append((own, len(own) == tensor.nbytes))
    return views, overlap


def _bytes(tensor: Tensor) -> range:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return range(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize)
