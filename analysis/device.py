"""A stand-in for an accelerator, which counts the bytes that cross to it and back.

Its tensors say that they are on the `meta` device, and keep their values in main memory. As with CUDA, they
have no `.numpy()`, and an operation that mixes them with the CPU's fails.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_map_only

DEVICE = torch.device("meta")
_CROSSING = (torch.ops.aten._to_copy.default, torch.ops.aten.copy_.default)


class Remote(Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values: Tensor) -> "Remote":
        layout = {
            "strides": values.stride(),
            "storage_offset": values.storage_offset(),
            "dtype": values.dtype,
        }
        made = Tensor._make_wrapper_subclass(cls, values.shape, device=DEVICE, **layout)
        made.values = values
        return made

    @classmethod
    def __torch_dispatch__(cls, operation: Any, types: Any, args: Any = (), options: Any = None) -> Any:
        return Accelerator().__torch_dispatch__(operation, types, args, options)


class Accelerator(TorchDispatchMode):
    """Inside `with`, in this thread, `.to(DEVICE)` moves a tensor there."""

    crossed = 0  # bytes

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), options: Any = None) -> Any:
        options = dict(options or {})
        tensors = [each for each in tree_flatten((args, options))[0] if isinstance(each, Tensor)]
        comes_from_it = any(isinstance(each, Remote) for each in tensors)
        if comes_from_it and operation not in _CROSSING and any(t.ndim and t.is_cpu for t in tensors):
            raise RuntimeError(f"{operation} got tensors on two devices")
        target = options.get("device") or (tensors[0].device if operation in _CROSSING else None)
        goes_to_it = comes_from_it if target is None else target == DEVICE
        options |= {"device": torch.device("cpu")} if options.get("device") else {}
        plain_args, plain_options = tree_map_only(Remote, lambda each: each.values, (args, options))
        result = operation(*plain_args, **plain_options)
        if operation in _CROSSING and isinstance(tensors[-1], Remote) != goes_to_it:
            self.crossed += result.nbytes
        if operation is torch.ops.aten._local_scalar_dense.default and comes_from_it:
            self.crossed += tensors[0].itemsize
        given = {id(each.values): each for each in tensors if isinstance(each, Remote)}

        def placed(values: Tensor) -> Tensor:
            return given[id(values)] if id(values) in given else Remote(values)

        return tree_map_only(Tensor, placed, result) if goes_to_it else result
