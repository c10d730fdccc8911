"""A model as one float32 vector."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from functools import cached_property
from typing import IO, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from decentralized.errors import InputError, WireError, suggest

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
    """

    def __init__(self, tensors: Iterable[tuple[str, Tensor]], *, alias: bool) -> None:
        named = list(tensors)
        self.tensors = [tensor for _, tensor in named]
        self.segments = [Segment(name, tuple(tensor.shape)) for name, tensor in named]
        self._sizes = [tensor.numel() for tensor in self.tensors]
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
        return any(tensor.itemsize < 4 for tensor in self.tensors)

    def split(self, vector: Tensor) -> list[Tensor]:
        """Views of `vector` in the tensors' shapes."""
        pieces = vector.split(self._sizes) if self._sizes else []
        return [piece.view(segment.shape) for piece, segment in zip(pieces, self.segments, strict=True)]

    def pieces(self) -> Iterator[Piece]:
        start = 0
        for layer, tensor in enumerate(self.tensors):
            row = 0
            for piece in buckets(tensor):
                rows = slice(row, row := row + len(piece))
                yield Piece(piece, slice(start, start := start + piece.numel()), layer, rows)

    def copy_into(self, vector: Tensor) -> Tensor:
        """A flat vector on any device."""
        for piece in self.pieces():
            vector[piece.span].view(piece.tensor.shape).copy_(piece.tensor)
        return vector

    def copy(self, device: torch.device | str = "cpu") -> Tensor:
        return self.copy_into(torch.empty(len(self), dtype=torch.float32, device=device))

    def assign(self, vector: Tensor) -> None:
        """From a flat vector on any device."""
        for piece in self.pieces():
            piece.tensor.copy_(vector[piece.span].view(piece.tensor.shape))

    def read(self) -> Tensor:
        """Bring `vector` up to date with the tensors, and return it."""
        for tensor, window in self._apart():
            window.copy_(tensor.detach())
        return self.vector

    def write(self, vector: Tensor) -> Tensor:
        """Set the tensors. Returns `self.vector`, which holds what they now hold, after any rounding."""
        if vector is not self.vector:
            self.vector.copy_(vector)
        for tensor, window in self._apart():
            tensor.detach().copy_(window)
            if tensor.dtype != torch.float32:
                window.copy_(tensor.detach())
        return self.vector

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
        kept = self.read().clone()
        self.write(vector)
        try:
            yield
        finally:
            self.write(kept)

    @cached_property
    def _windows(self) -> list[Tensor]:
        return self.split(self.vector)

    def _apart(self) -> Iterable[tuple[Tensor, Tensor]]:
        return () if self.is_aliased else zip(self.tensors, self._windows, strict=True)


class FlatModel:
    """A model's state in groups, tied tensors once.

    `weights` are the trainable parameters. `buffers` are the float buffers, such as BatchNorm's
    statistics. `fixed` is what no round touches: frozen parameters, and integer and bool buffers.
    `base` is the frozen model under peft's adapters, which does not even travel to a new node.

    The layers that `private` names are in no group, and with `private_buffers` no buffer is.
    """

    def __init__(self, model: nn.Module, private: Sequence[str] = (), private_buffers: bool = False) -> None:
        model = getattr(model, "_orig_mod", model)  # torch.compile's wrapper would prefix every name
        parameters = dict(model.named_parameters())
        for name, parameter in parameters.items():
            if nn.parameter.is_lazy(parameter):
                raise InputError(f"the parameter {name} has no shape yet: run one batch before joining")
            if parameter.requires_grad and not parameter.is_floating_point():
                raise InputError(f"the parameter {name} is {parameter.dtype}; only real floats can be shared")
        saved = model.state_dict().keys()  # other buffers are caches, which a module rebuilds at will
        self._model, self._trainable = model, [p for p in parameters.values() if p.requires_grad]
        home = _named(model, private)
        parameters = {name: p for name, p in parameters.items() if id(p) not in home}
        buffers = {
            name: buffer
            for name, buffer in model.named_buffers()
            if name in saved and id(buffer) not in home and not private_buffers
        }
        self._buffer_names = [name for name, buffer in buffers.items() if _averages(buffer)]
        self.weights = Flat(((n, p) for n, p in parameters.items() if p.requires_grad), alias=True)
        if not len(self.weights):
            raise InputError("the model has no trainable parameters" + " but private ones" * bool(private))
        frozen, under = (
            {name: p for name, p in parameters.items() if not p.requires_grad},
            under_adapters(model),
        )
        # peft keeps the original of a layer that it trains whole, such as a random head, unused.
        used = {id(p) for name, p in under.items() if ".original_module." not in name}
        self.base = {name: p for name, p in frozen.items() if id(p) in used}
        self.fixed: dict[str, Tensor] = {name: p for name, p in frozen.items() if name not in under}
        self.fixed |= {name: buffer for name, buffer in buffers.items() if name not in self._buffer_names}
        self._buffers = Flat(((name, model.get_buffer(name)) for name in self._buffer_names), alias=False)
        self._buffers.read()

    @property
    def buffers(self) -> Flat:
        """Looked up anew each time, because a module may replace a buffer rather than update it."""
        self._buffers.tensors = [self._model.get_buffer(name) for name in self._buffer_names]
        return self._buffers

    def tensors(self) -> dict[str, Tensor]:
        """All that is neither base nor private, by name."""
        groups = (self.weights, self.buffers)
        shared = {s.name: t for group in groups for s, t in zip(group.segments, group.tensors, strict=True)}
        return shared | self.fixed

    @property
    def nbytes(self) -> int:
        """Of `tensors`."""
        return sum(tensor.nbytes for tensor in self.tensors().values())

    def trainable(self, vector: Tensor) -> Tensor:
        """A copy of a shared vector, with the private parameters put in their places."""
        pieces = dict(zip(map(id, self.weights.tensors), self.weights.split(vector), strict=True))
        return torch.cat([pieces.get(id(p), p.detach()).to(vector).reshape(-1) for p in self._trainable])


def under_adapters(model: nn.Module) -> dict[str, Tensor]:
    """The frozen parameters that belong to none of peft's adapters; none without peft."""
    adapters = {name for module in model.modules() for name in getattr(module, "peft_config", ())}
    named = model.named_parameters(remove_duplicate=False) if adapters else ()
    return {name: p for name, p in named if not p.requires_grad and not adapters & set(name.split("."))}


def raw_bytes(tensor: Tensor) -> memoryview:
    """A tensor's elements in row-major order, whatever its device, dtype and layout."""
    return tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data


def buckets(tensor: Tensor) -> Sequence[Tensor]:
    """Views of whole rows."""
    tensor = tensor.detach() if tensor.ndim else tensor.detach()[None]
    most = BUCKET if tensor.is_cpu else _ON_DEVICE
    return tensor.split(max(1, most * len(tensor) // tensor.numel())) if tensor.numel() else ()


def raw_pieces(tensors: Iterable[Tensor]) -> Iterator[memoryview]:
    """Their `raw_bytes`, a bucket at a time."""
    return (raw_bytes(piece) for tensor in tensors for piece in buckets(tensor))


def fill(tensors: Sequence[Tensor], file: IO[bytes]) -> None:
    """From their `raw_bytes` in the rest of a file that came over the network. All change, or none."""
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
                elif not new.isfinite().all() and all(each.isfinite().all() for each in buckets(tensor)):
                    raise WireError("a model that is not finite")


def as_tensor(array: np.ndarray) -> Tensor:
    """Without a copy, unless the array is read-only: torch has no read-only tensors."""
    return torch.from_numpy(array if array.flags.writeable else array.copy())


def _named(model: nn.Module, patterns: Sequence[str]) -> set[int]:
    """The ids of the tensors that a pattern names, by their own name or by that of a module around them."""
    named = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
    found: set[int] = set()
    for pattern in patterns:
        hits = {id(t) for name, t in named if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")}
        if not hits:
            layers = {name.rpartition(".")[0] or name for name, _ in named}
            raise InputError(f"no layer of the model is named {pattern!r}. {suggest(pattern, layers):.300}")
        found |= hits
    return found


def _averages(buffer: Tensor) -> bool:
    """An attention mask of -inf is a constant, not a statistic."""
    return buffer.is_floating_point() and not bool(buffer.isinf().any())
