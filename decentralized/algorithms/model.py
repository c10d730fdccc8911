"""Which of a model's tensors are shared, and how."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from decentralized.algorithms.flat import Flat, real, under_adapters
from decentralized.algorithms.ties import is_plain, ties
from decentralized.errors import InputError, suggest

_MASKED = -1e15  # a buffer with a value below this is a mask


class Layer(NamedTuple):
    """All that nodes need to know to match a tensor."""

    name: str
    shape: tuple[int, ...]
    dtype: str

    @classmethod
    def of(cls, name: str, tensor: Tensor) -> Self:
        return cls(name, tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."))

    def __str__(self) -> str:
        return f"{self.name} {list(self.shape)} {self.dtype}"

    @property
    def nbytes(self) -> int:
        return int(math.prod(self.shape) * getattr(torch, self.dtype).itemsize)

    def blank(self, device: torch.device | str = "cpu") -> Tensor:
        return torch.zeros(self.shape, dtype=getattr(torch, self.dtype), device=device)


class FlatModel:
    """A model's state in groups, tied tensors once.

    `weights` are the parameters that are or were trainable, and `frozen` the others. `base` is the frozen
    model under peft's adapters, which does not even travel to a new node. `buffers` are the float buffers,
    such as BatchNorm's statistics, and `loose` those that cannot be averaged.

    Sparse buffers and the layers that `private` names are in no group. With `private_buffers` no buffer is,
    and with `private_loose` none is loose. With `by_name`, the order in which the model has made its buffers
    does not matter. Tensors that a saved state holds `apart` stay so, even if they share memory.
    """

    def __init__(
        self,
        model: nn.Module,
        private: Sequence[str] = (),
        private_buffers: bool = False,
        by_name: bool = False,
        apart: Collection[str] = (),
        private_loose: bool = False,
    ) -> None:
        self._model: nn.Module = getattr(model, "_orig_mod", model)  # torch.compile's would prefix every name
        self._private, self._private_buffers = private, private_buffers
        self._home: dict[int, Tensor] = {}  # all that has been private, whatever its name is now
        self._apart, self._private_loose = apart, private_loose
        for name, parameter in self._model.named_parameters():
            if nn.parameter.is_lazy(parameter):
                raise InputError(f"the parameter {name} has no shape yet: run one batch before joining")
        _require_matches(self._model, private)
        self._trainable = [p for p in self._model.parameters() if p.requires_grad]
        parameters, buffers, are_tied = self._survey()
        trainable = {name: p for name, p in parameters.items() if p.requires_grad}
        _require_no_masks(trainable)
        self.weights = Flat(trainable.items(), alias=not are_tied)
        if not len(self.weights):
            raise InputError("the model has no trainable parameters" + " but private ones" * bool(private))
        self.layers = [Layer.of(*named) for named in trainable.items()]
        self._awaited: set[Layer] = set()  # other nodes have these layers, and this one's model not yet
        under = under_adapters(self._model)
        # peft keeps the original of a layer that it trains whole, such as a random head, unused.
        used = {id(p) for name, p in under.items() if ".original_module." not in name}
        self.base = {name: p for name, p in parameters.items() if id(p) in used}
        self._first = trainable | {name: p for name, p in parameters.items() if name not in under}
        self._first_layers = {name: Layer.of(name, tensor) for name, tensor in self._first.items()}
        self._n_trainable = len(trainable)
        self._masks: set[str] = set()  # averaged buffers that have become masks, and are loose while they are
        names = sorted(buffers) if by_name else list(buffers)
        self._first_buffers = {name: Layer.of(name, buffers[name]) for name in names}
        self._first_averaged = [
            name for name in names if _averages(buffers[name]) and not (by_name and self._is_pruning(name))
        ]
        self.buffer_layers = [self._first_buffers[name] for name in self._first_averaged]
        self.gained: list[Layer] = []  # float buffers that have come since, and are not averaged yet
        self._buffers = Flat(((name, buffers[name]) for name in self._first_averaged), alias=False)
        self._buffers.read()
        self._remember(parameters, buffers)
        self._first_owners = self._owners

    @property
    def buffers(self) -> Flat:
        """Looked up anew each time, because a module may replace a buffer rather than update it."""
        self._buffers.tensors = list(map(self._buffer_for, self.buffer_layers, self._buffers.tensors))
        return self._buffers

    @property
    def frozen(self) -> dict[str, Tensor]:
        shared = {layer.name for layer in self.layers}
        return {name: self._first[name] for name in sorted(self._first.keys() - shared)}

    @property
    def loose(self) -> dict[str, Tensor]:
        """As they are now. Those in float64 are averaged too, but not to their last bit."""
        averaged = {id(tensor) for tensor in self.buffers.tensors if tensor.itemsize <= 4}
        now = ((name, self._buffer(name)) for name in sorted(self._owners) if not self._private_loose)
        return {name: tensor for name, tensor in now if tensor is not None and id(tensor) not in averaged}

    def tensors(self) -> dict[Layer, Tensor]:
        """Those of all groups but the base."""
        others = {Layer.of(name, tensor): tensor for name, tensor in (self.frozen | self.loose).items()}
        tensors = [*self.weights.tensors, *self.buffers.tensors]
        return dict(zip([*self.layers, *self.buffer_layers], tensors, strict=True)) | others

    def as_joined(self) -> dict[str, Tensor]:
        """The tensors that a node starts with, whatever the model has gained or changed since."""
        parameters = list(self._first.items())
        buffers = {name: self._buffer_for(layer) for name, layer in self._first_buffers.items()}
        first = {name: buffers[name] for name in self._first_averaged}
        tensors = dict(parameters[: self._n_trainable]) | first | dict(parameters) | buffers
        layers = self._first_layers | self._first_buffers
        return {name: t.detach().to(getattr(torch, layers[name].dtype)) for name, t in tensors.items()}

    @property
    def nbytes(self) -> int:
        """Of `as_joined`."""
        return sum(layer.nbytes for layer in (self._first_layers | self._first_buffers).values())

    def seal(self) -> None:
        """From now on the frozen parameters are copies."""
        self._first |= {name: tensor.detach().to("cpu", copy=True) for name, tensor in self.frozen.items()}

    def trainable(self, vector: Tensor) -> Tensor:
        """A copy of a shared vector, with the private parameters put in their places."""
        pieces = dict(zip(map(id, self.weights.tensors), self.weights.split(vector), strict=True))
        return torch.cat([pieces.get(id(p), p.detach()).to(vector).reshape(-1) for p in self._trainable])

    def release_resized(self, start: Callable[[], Tensor]) -> bool:
        """Whether parameters have changed their shape in place. They become `news`.

        In `weights` a copy stands in for each, with its values in the vector that `start` returns.
        """
        weights, held = self.weights, list(zip(self.layers, self.weights.tensors, strict=True))
        blanks = {id(t): t.new_zeros(layer.shape) for layer, t in held if t.shape != layer.shape}
        if blanks:
            weights.tensors = [blanks.get(id(t), t) for t in weights.tensors]
            for (_, tensor), values in zip(held, weights.split(start()), strict=True):
                if id(tensor) in blanks:
                    real(blanks[id(tensor)]).copy_(values)
                    self._known.pop(id(tensor), None)
            self._first = {name: blanks.get(id(t), t) for name, t in self._first.items()}
        return bool(blanks)

    def release_others(self) -> None:
        """Copies stand in for frozen parameters that were resized, and for buffers that have become masks."""
        for name, tensor in self._first.items():
            if tensor.shape != (shape := self._first_layers[name].shape):
                self._first[name] = _cropped(tensor, shape)
                self._known.pop(id(tensor), None)
        flat, before = self._buffers, self._masks
        self._masks = {layer.name for layer in self.buffer_layers if _is_mask(self._buffer(layer.name))}
        for at, layer in enumerate(self.buffer_layers):
            if layer.name in self._masks and (layer.name not in before or _is_mask(flat.tensors[at])):
                flat.tensors[at] = flat.split(flat.vector)[at].clamp(min=_MASKED / 2)

    def news(self) -> dict[Layer, Tensor]:
        """The parameters that belong in `weights` and are not there: new, unfrozen and untied ones."""
        known, frozen = self._known, self._frozen_ids
        if self._outline == self._draw_outline() and all(
            id(p) in known and not (p.requires_grad and id(p) in frozen) for p in self._model.parameters()
        ):
            return {}
        (parameters, buffers, _), shared = self._survey(), set(map(id, self.weights.tensors))
        found = {
            Layer.of(name, p): p
            for name, p in sorted(parameters.items())
            if id(p) not in shared and (p.requires_grad or id(p) not in known)
        }
        _require_no_masks({layer.name: p for layer, p in found.items()})
        if not found:
            self._remember(parameters, buffers)
        self._note_gained(buffers)
        return found

    def is_replaced(self, layer: Layer) -> bool:
        """Of one of the `news`: whether it takes the place of a tensor that this node has shared."""
        return layer in self.layers and layer not in self._awaited

    def lay_out(self, layers: Sequence[Layer], buffer_layers: Sequence[Layer]) -> None:
        """Make these the `weights` and `buffers`. A blank stands in for one that the model has yet to get."""
        parameters, buffers, are_tied = self._survey()
        held = dict(zip(self.layers, self.weights.tensors, strict=True))
        taken = {id(held[layer]) for layer in layers if layer in held}
        own = {Layer.of(name, p): p for name, p in parameters.items() if id(p) not in taken}
        for layer in self._awaited & own.keys() & held.keys():
            own[layer].data.copy_(held[layer])
        missing = [layer for layer in layers if layer not in held and layer not in own]
        self._awaited = self._awaited - own.keys() | set(missing)
        held |= own | {layer: layer.blank(self.weights.tensors[0].device) for layer in missing}
        self.layers = list(layers)
        self.weights.hold([(layer.name, held[layer]) for layer in layers], alias=not are_tied)
        self._first |= {
            each.name: own[each] for each in self._first_layers.values() & own.keys() & set(layers)
        }
        self._remember(parameters, buffers)
        held = dict(zip(self.buffer_layers, self.buffers.tensors, strict=True))
        named = [(layer.name, self._buffer_for(layer, held.get(layer))) for layer in buffer_layers]
        self.buffer_layers = list(buffer_layers)
        self._awaited |= {Layer.of(name, t) for name, t in named if t is not self._buffer(name)} - held.keys()
        self._buffers.hold(named, alias=False)
        self._buffers.read()
        self._note_gained(buffers)
        self.release_others()

    def _survey(self) -> tuple[dict[str, Tensor], dict[str, Tensor], bool]:
        """The parameters and the buffers that may travel, and whether any tensors share memory."""
        model = self._model
        saved = model.state_dict().keys()  # other buffers are caches, which a module rebuilds at will
        self._home |= {id(t): t for name, t in _named(model) if _matches(name, self._private)}
        parameters = {name: p for name, p in model.named_parameters() if not nn.parameter.is_lazy(p)}
        buffers = {name: b for name, b in model.named_buffers() if not nn.parameter.is_lazy(b)}
        views, are_tied = ties((named := parameters | buffers).values())
        if apart := {name for name in self._apart if id(named.get(name)) in views}:
            views, are_tied = ties(t for name, t in named.items() if name not in apart)
        home, self._are_tied = self._home.keys() | views, are_tied
        for name, parameter in parameters.items():
            if parameter.requires_grad and not is_plain(parameter) and id(parameter) not in home:
                raise InputError(f"the parameter {name} is not dense. Make it so, or name it in `private`.")
        shown = {} if self._private_buffers else {name: b for name, b in buffers.items() if name in saved}
        shown = {
            name: b for name, b in shown.items() if not self._private_loose or (is_plain(b) and _averages(b))
        }
        parameters_, buffers_ = (
            {name: t for name, t in group.items() if id(t) not in home and is_plain(t)}
            for group in (parameters, shown)
        )
        return dict(parameters_), buffers_, are_tied

    def _remember(self, parameters: Mapping[str, Tensor], buffers: Mapping[str, Tensor]) -> None:
        """It holds on to all parameters, so that no new one can take the id of an old one."""
        self._known = {id(p): p for p in self._model.parameters() if not nn.parameter.is_lazy(p)}
        self._outline = self._draw_outline()
        self._frozen_ids = set(map(id, parameters.values())) - set(map(id, self.weights.tensors))
        places = {name: name.rpartition(".") for name in buffers}
        self._owners = {name: (self._model.get_submodule(at), key) for name, (at, _, key) in places.items()}
        for layer, blank in zip(self.buffer_layers, self._buffers.tensors, strict=True):
            if layer in self._awaited and (own := self._buffer_for(layer, blank)) is not blank:
                own.copy_(blank)
                self._awaited.remove(layer)

    def _draw_outline(self) -> list[object]:
        """It changes when a layer is replaced or gains a buffer, and when `to` parts tied tensors."""
        layers = [(each, [b is None for b in each._buffers.values()]) for each in self._model.modules()]
        return [*layers, *(p.data_ptr() for p in self._known.values() if self._are_tied and is_plain(p))]

    def _note_gained(self, buffers: Mapping[str, Tensor]) -> None:
        """One that has only changed its shape, as an observer's does, may do so again and stays loose."""
        first = {name: owner for name, (owner, _) in self._first_owners.items()}
        new = [
            name
            for name in buffers
            if self._model.get_submodule(name.rpartition(".")[0]) is not first.get(name)
        ]
        layers = (
            Layer.of(name, buffers[name])
            for name in sorted(new)
            if _averages(buffers[name]) and not self._is_pruning(name)
        )
        self.gained = [layer for layer in layers if layer not in self.buffer_layers]

    def _is_pruning(self, buffer: str) -> bool:
        """A mask of `torch.nn.utils.prune`, which a mean would turn into fractions."""
        place, _, key = buffer.rpartition(".")
        return key.endswith("_mask") and hasattr(self._model.get_submodule(place), f"{key[:-5]}_orig")

    def _buffer(self, name: str) -> Tensor | None:
        owner, key = self._owners.get(name, (self._model, ""))
        return owner._buffers.get(key)

    def _buffer_for(self, layer: Layer, last: Tensor | None = None) -> Tensor:
        """If the model's has gone or changed its shape or kind, the `last` one or a blank stands in."""
        is_float = getattr(torch, layer.dtype).is_floating_point
        for tensor in None if layer.name in self._masks else self._buffer(layer.name), last:
            if tensor is not None and tensor.shape == layer.shape and tensor.is_floating_point() == is_float:
                return tensor
        return layer.blank()


def _cropped(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """A copy that is cut or padded to that shape."""
    copy = tensor.new_zeros(shape)
    if copy.ndim == tensor.ndim:
        common = tuple(slice(min(sizes)) for sizes in zip(shape, tensor.shape, strict=True))
        copy[common] = tensor.detach()[common]
    return copy


def _lowest(tensor: Tensor) -> float:
    is_fit = tensor.is_floating_point() and tensor.itemsize > 1 and tensor.numel() and is_plain(tensor)
    return float(tensor.detach().min()) if is_fit else 0.0


def _is_mask(buffer: Tensor | None) -> bool:
    return buffer is not None and _lowest(buffer) < _MASKED


def _require_no_masks(parameters: Mapping[str, Tensor]) -> None:
    for name in (name for name, parameter in parameters.items() if _lowest(parameter) == -math.inf):
        raise InputError(
            f"the parameter {name} holds -inf, so its changes cannot be measured. Put a finite number there, "
            "such as -1e4, or keep the mask in a buffer."
        )


def _named(model: nn.Module) -> list[tuple[str, Tensor]]:
    return [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]


def _matches(name: str, patterns: Sequence[str]) -> bool:
    """By the tensor's own name, or by that of a module around it."""
    return any(fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*") for pattern in patterns)


def _require_matches(model: nn.Module, patterns: Sequence[str]) -> None:
    names = [name for name, _ in _named(model)]
    for pattern in patterns:
        if not any(_matches(name, [pattern]) for name in names):
            layers = {name.rpartition(".")[0] or name for name in names}
            raise InputError(f"no layer of the model is named {pattern!r}. {suggest(pattern, layers):.300}")


def _averages(buffer: Tensor) -> bool:
    """An attention mask of -inf, or of the lowest float, is a constant and not a statistic."""
    return buffer.is_floating_point() and math.isfinite(float(buffer.float().square().sum()))
