"""The line between the ranks of a node. It carries msgpack and raw tensors, and never a pickle."""

from collections import Counter
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import msgpack
import torch
import torch.distributed as dist
from torch import Tensor

from decentralized.errors import NodeError
from decentralized.peer.rank import Place, own_place

TO_START = 300.0  # seconds for all ranks to come to `join`
_SLOT = 64  # bytes. A short message travels with its length, in one collective.
_opened = Counter[tuple[int, ...]]()


class Crew:
    """A gloo group beside the model's own, whose timeout is shorter than a wait for a neighbour may be.

    torch does not know of it. So ranks outside it need not take part, and closing it wakes all that wait.
    """

    def __init__(self, ranks: Sequence[int], seconds: float) -> None:
        self.size, self.rank = len(ranks), list(ranks).index(dist.get_rank())
        self.is_open, self._group = True, None
        if self.size > 1:
            _opened[key := tuple(ranks)] += 1
            name = f"decentralized/{hash(key)}/{_opened[key]}"
            store = dist.PrefixStore(name, dist.distributed_c10d._get_default_store())
            try:
                self._group = dist.ProcessGroupGloo(store, self.rank, self.size, timedelta(seconds=seconds))
            except RuntimeError as error:
                raise NodeError(f"not all of ranks {list(ranks)} have called join: {_gist(error)}") from None

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, in order."""
        data = msgpack.packb(value, default=_as_plain)
        heads = self._gather(len(data).to_bytes(8) + data[:_SLOT], 8 + _SLOT)
        sizes, bodies = [int.from_bytes(head[:8]) for head in heads], [head[8:] for head in heads]
        if max(sizes) > _SLOT:
            bodies = self._gather(data, max(sizes))
        return [
            msgpack.unpackb(b[:size], strict_map_key=False) for b, size in zip(bodies, sizes, strict=True)
        ]

    def tell(self, value: Any = None) -> Any:
        """The first rank's value."""
        return self.gather(None if self.rank else value)[0]

    def share(self, tensor: Tensor) -> Tensor:
        """The bits of the first rank's tensor, in main memory. Of another rank's only the form counts."""
        own = (
            torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
            if self.rank
            else tensor.detach().cpu()
        )
        own = own.contiguous()
        if own.numel():
            self._do(lambda group: group.broadcast([own.view(-1).view(torch.uint8)]))
        return own

    def close(self) -> None:
        self.is_open, self._group = False, None

    def _gather(self, data: bytes, size: int) -> list[bytes]:
        own = torch.frombuffer(bytearray(data.ljust(size)), dtype=torch.uint8)
        rows = own.repeat(self.size, 1)
        self._do(lambda group: group.allgather([list(rows)], [own]))
        return [row.tobytes() for row in rows.numpy()]

    def _do(self, collective: Callable[[Any], Any]) -> None:
        if not self.is_open:
            raise NodeError("the ranks of this node have parted")
        try:
            if self._group:
                collective(self._group).wait()
        except RuntimeError as error:
            self.close()
            raise NodeError(f"another rank of this node has failed or ended: {_gist(error)}") from None


def place_of(ranks: Sequence[int]) -> Place:
    """Of the node that these ranks are. If there are others in the world, all of them must ask."""
    if len(ranks) == 1:
        return own_place()
    if len(ranks) == (world := dist.get_world_size()):
        return Place(0, 1, world)
    firsts = sorted(set(Crew(range(world), TO_START).gather(ranks[0])))
    return Place(firsts.index(ranks[0]), len(firsts), world)


def _as_plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _gist(error: Exception) -> str:
    """gloo's first sentence, without its place in the source."""
    return str(error).partition("] ")[2].partition(". ")[0] or str(error).partition("\n")[0]
