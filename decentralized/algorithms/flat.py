"""Tensors as one vector of real numbers, and as bytes."""

import math
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import accumulate, pairwise
from typing import IO, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from decentralized.errors import WireError

BUCKET = 2**19  # weights that are handled at once
_ON_DEVICE = 2**24  # there each operation has a price, whatever its size


class Segment(NamedTuple):
    """A named stretch of a vector: a layer's weights, or a band of a transform."""

    name: str
    shape: tuple[int, ...]


class Piece(NamedTuple):
    """Some rows of a layer: at most a bucket, unless one row is more."""

    tensor: Tensor  # a view
    span: slice  # in the flat vector
    layer: int
    rows: slice


class Flat:
    """Some tensors, one after the other, as `vector`.

    With `alias`, contiguous float32 CPU tensors are moved into the vector, and reading and writing cost
    nothing. Each still has a storage of its own, so `torch.save` and safetensors see no sharing. If any is
    another kind (bf16, channels-last, CUDA), `read` and `write` copy, and only they make the vector.
    A complex tensor has a last axis for its two parts.
    """

    def __init__(self, tensors: Iterable[tuple[str, Tensor]], *, alias: bool) -> None:
        self.segments: list[Segment] = []
        self.hold(list(tensors), alias=alias)

    def hold(self, named: Sequence[tuple[str, Tensor]], *, alias: bool) -> None:
        """These, in place of the last."""
        for name in ("vector", "array", "_windows"):
            vars(self).pop(name, None)
        self.tensors = [tensor for _, tensor in named]
        self.segments[:] = [Segment(name, tuple(real(tensor).shape)) for name, tensor in named]
        self._sizes = [math.prod(segment.shape) for segment in self.segments]
        self.spans = [slice(*ends) for ends in pairwise(accumulate(self._sizes, initial=0))]
        self._addresses: list[int] | None = None
        if alias and all(t.is_cpu and t.dtype == torch.float32 and t.is_contiguous() for t in self.tensors):
            for tensor, window in zip(self.tensors, self._windows, strict=True):
                tensor.data = torch.from_numpy(window.copy_(tensor.detach()).numpy())
            self._addresses = list(map(Tensor.data_ptr, self.tensors))

    def __len__(self) -> int:
        return sum(self._sizes)

    @cached_property
    def vector(self) -> Tensor:
        return torch.empty(len(self), dtype=torch.float32, device="cpu")

    @cached_property
    def array(self) -> np.ndarray:
        return self.vector.numpy()

    @property
    def is_aliased(self) -> bool:
        """`model.to(...)` can move a tensor out of the vector at any time."""
        return self._addresses is not None and list(map(Tensor.data_ptr, self.tensors)) == self._addresses

    @property
    def is_coarse(self) -> bool:
        """Whether some tensor would round away what float32 keeps."""
        return any(tensor.dtype.to_real().itemsize < 4 for tensor in self.tensors)

    @property
    def dtype(self) -> torch.dtype:
        """Of a vector that rounds no tensor."""
        is_fine = any(tensor.dtype.to_real() == torch.float64 for tensor in self.tensors)
        return torch.float64 if is_fine else torch.float32

    def split(self, vector: Tensor) -> list[Tensor]:
        """Views of `vector` in the tensors' shapes."""
        pieces = vector.split(self._sizes) if self._sizes else []
        return [piece.view(segment.shape) for piece, segment in zip(pieces, self.segments, strict=True)]

    def pieces(self) -> Iterator[Piece]:
        start = 0
        for layer, tensor in enumerate(self.tensors):
            row = 0
            for piece in buckets(real(tensor)):
                rows = slice(row, row := row + len(piece))
                yield Piece(piece, slice(start, start := start + piece.numel()), layer, rows)

    def copy_into(self, vector: Tensor) -> Tensor:
        """A flat vector on any device."""
        for piece in self.pieces():
            vector[piece.span].view(piece.tensor.shape).copy_(piece.tensor)
        return vector

    def copy(self, device: torch.device | str = "cpu", dtype: torch.dtype | None = None) -> Tensor:
        return self.copy_into(torch.empty(len(self), dtype=dtype or self.dtype, device=device))

    def assign(self, vector: Tensor) -> None:
        """From a flat vector on any device."""
        for piece in self.pieces():
            piece.tensor.copy_(vector[piece.span].view(piece.tensor.shape))

    def read(self) -> Tensor:
        """Bring `vector` up to date with the tensors, and return it."""
        for tensor, window in self._apart():
            window.copy_(tensor)
        return self.vector

    def write(self, vector: Tensor) -> Tensor:
        """Set the tensors. Returns `self.vector`, which holds what they now hold, after any rounding."""
        if vector is not self.vector:
            self.vector.copy_(vector)
        for tensor, window in self._apart():
            tensor.copy_(window)
            if tensor.dtype != torch.float32:
                window.copy_(tensor)
        return self.vector

    def move(self, vector: Tensor) -> Tensor:
        """Like `write`, but float64 keeps what float32 cannot tell, so that small steps add up."""
        rests = [(t, (t - t.float()).nan_to_num_(0, 0, 0)) for t, _ in self._apart() if t.itemsize > 4]
        self.write(vector)
        for tensor, rest in rests:
            tensor.add_(rest)
        return self.read() if rests else self.vector

    def add(self, vector: Tensor, scale: float) -> None:
        """Add `scale * vector` to the tensors."""
        if self.is_aliased:
            self.vector.add_(vector, alpha=scale)
            return
        for tensor, span, *_ in self.pieces():
            tensor.add_(vector[span].view(tensor.shape).to(tensor.device), alpha=scale)

    @contextmanager
    def holding(self, vector: Tensor) -> Iterator[None]:
        """Set the tensors for a while."""
        kept = self.copy()
        self.write(vector)
        try:
            yield
        finally:
            self.assign(kept)
            self.read()

    @cached_property
    def _windows(self) -> list[Tensor]:
        return self.split(self.vector)

    def _apart(self) -> Iterable[tuple[Tensor, Tensor]]:
        return () if self.is_aliased else zip(map(real, self.tensors), self._windows, strict=True)


def real(tensor: Tensor) -> Tensor:
    """A view that autograd does not see: a graph that is still to be used stays valid when it is written."""
    return torch.view_as_real(tensor.data) if tensor.is_complex() else tensor.data


def under_adapters(model: nn.Module) -> dict[str, Tensor]:
    """The frozen parameters that belong to none of peft's adapters; none without peft."""
    adapters = {name for module in model.modules() for name in getattr(module, "peft_config", ())}
    named = model.named_parameters(remove_duplicate=False) if adapters else ()
    return {name: p for name, p in named if not p.requires_grad and not adapters & set(name.split("."))}


def raw_bytes(tensor: Tensor) -> memoryview:
    """A tensor's elements in row-major order, whatever its device, dtype and layout."""
    octets = tensor.detach().cpu().resolve_conj().contiguous().reshape(-1).view(torch.uint8)
    return np.from_dlpack(octets).data  # after `numpy()`, the tensor could never be resized


def buckets(tensor: Tensor) -> Sequence[Tensor]:
    """Views of whole rows."""
    tensor = tensor.detach() if tensor.ndim else tensor.detach()[None]
    most = BUCKET if tensor.is_cpu else _ON_DEVICE
    return tensor.split(max(1, most * len(tensor) // tensor.numel())) if tensor.numel() else ()


def raw_pieces(tensors: Iterable[Tensor]) -> Iterator[memoryview]:
    """Their `raw_bytes`, a bucket at a time."""
    return (raw_bytes(piece) for tensor in tensors for piece in buckets(tensor))


def fill(tensors: Sequence[Tensor], file: IO[bytes], unchecked: Iterable[Tensor] = ()) -> None:
    """From their `raw_bytes` in the rest of a file that came over the network. All change, or none.

    Only those in `unchecked` may go from finite to not finite.
    """
    free = set(unchecked)
    start, size = file.tell(), sum(tensor.nbytes for tensor in tensors)
    if (found := file.seek(0, os.SEEK_END) - start) != size:
        raise WireError(f"a model of {found} bytes, not {size}: do the dtypes differ?")
    for writes in (False, True):
        file.seek(start)
        for tensor in tensors:
            for old in buckets(tensor):
                new = torch.frombuffer(bytearray(file.read(old.nbytes)), dtype=old.dtype).view(old.shape)
                if writes:
                    old.copy_(new)
                elif tensor not in free and not _is_finite(new) and all(map(_is_finite, buckets(tensor))):
                    raise WireError("a model that is not finite")


def as_tensor(array: np.ndarray) -> Tensor:
    """Without a copy, unless the array is read-only: torch has no read-only tensors."""
    return torch.from_numpy(array if array.flags.writeable else array.copy())


def _is_finite(tensor: Tensor) -> bool:
    return bool(
        (tensor.float() if tensor.itemsize == 1 else tensor).isfinite().all()
    )  # float8 has no such test
