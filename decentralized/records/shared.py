"""The logs of what a node shared. docs/run-folder.md describes the files."""

import logging
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from zipfile import ZipFile

import numpy as np
from numpy.lib import format as npy
from pydantic import Field, field_validator

from decentralized.atomic import replacing
from decentralized.records.append import RoundFile
from decentralized.records.folder import NodeFolder, write_versioned
from decentralized.records.metrics import require_tensorboard
from decentralized.settings import Settings

logger = logging.getLogger(__name__)

LAYOUT = "layout.json"
COUNTS = "counts.npz"
LAYERS = "layers.bin"
INDICES = "indices.bin"
ACCUMULATED = "accumulated.bin"

SAVE_SECONDS = 10.0  # the counts on disk are at least this far apart in time,
SAVE_COST = 0.005  # and further if saving them would take more than this part of the run


class LogSettings(Settings):
    """The `[log]` table."""

    save_shared: bool | list[int] = Field(default=[0, 1])
    """The nodes that log which indices they send in each round; `true` for all, `false` for none."""
    save_accumulated: bool | list[int] = False
    """The nodes that log their accumulator, at 4 bytes per parameter and round."""
    tensorboard: bool = False
    """Write events during the run, for `tensorboard --logdir RUN_DIR`."""

    @field_validator("save_shared", "save_accumulated", mode="before")
    @classmethod
    def _names_nodes(cls, nodes: object) -> object:
        """pydantic would read 1 as true, and [true] as node 1."""
        ids = isinstance(nodes, list | tuple) and all(type(node) is int and node >= 0 for node in nodes)
        if not ids and not isinstance(nodes, bool):
            raise ValueError(f"should be true, false or a list of node ids such as [0, 1], not {nodes!r:.60}")
        return nodes

    @field_validator("tensorboard")
    @classmethod
    def _is_installed(cls, wanted: bool) -> bool:
        if wanted:
            require_tensorboard()
        return wanted


class SharedLog:
    """Records what one node sends. `segments` are the (name, shape) of the vector's parts, in order.

    A resume passes `keep_rounds` for the files and calls `load_state_dict` for the counts.
    """

    def __init__(
        self,
        folder: NodeFolder,
        node: int,
        segments: Sequence[tuple[str, tuple[int, ...]]],
        settings: LogSettings,
        keep_rounds: int | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._path, self._clock = folder.shared, clock
        self._counts = ShareCounts(0)
        self._next_save = self._clock() + SAVE_SECONDS
        self._warned = False

        def open_if(chosen: bool | list[int], name: str) -> RoundFile | None:
            wanted = chosen if isinstance(chosen, bool) else node in chosen
            return RoundFile(self._path / name, keep_rounds) if wanted else None

        self._layers = RoundFile(self._path / LAYERS, keep_rounds)
        self._indices = open_if(settings.save_shared, INDICES)
        self._accumulated = open_if(settings.save_accumulated, ACCUMULATED)
        self.lay_out(segments)

    def lay_out(self, segments: Sequence[tuple[str, tuple[int, ...]]]) -> None:
        """Layers may be added at the end. The rounds so far then hold nothing of them."""
        sizes = [math.prod(shape) for _, shape in segments]
        self._bounds = np.cumsum([0, *sizes])
        self._everything = np.array(sizes, "<u4").tobytes()
        self._counts.resize(sum(sizes))
        layers = [{"name": name, "shape": shape} for name, shape in segments]
        with self._tolerating(LAYOUT) as path:
            write_versioned(path, {"layers": layers})

    @property
    def accumulates(self) -> bool:
        return self._accumulated is not None

    def record(self, round: int, indices: np.ndarray | None, accumulator: np.ndarray | None = None) -> None:
        """Log one round. `indices` are sorted and distinct, or None if everything was sent."""
        self._counts.add(indices)
        if indices is None:
            self._layers.write(round, self._everything)
        else:
            cuts = indices.searchsorted(self._bounds).astype("<u4")
            self._layers.write(round, (cuts[1:] - cuts[:-1]).tobytes())
        if self._indices is not None:
            from decentralized.codecs.indices import encode_indices  # which would make plots wait for Numba

            self._indices.write(round, b"" if indices is None else b"\x01" + encode_indices(indices))
        if self._accumulated is not None and accumulator is not None:
            self._accumulated.write(round, np.asarray(accumulator, "<f4").tobytes())
        if self._clock() >= self._next_save:
            self._save_counts()

    def state_dict(self) -> dict[str, np.ndarray]:
        return self._counts.state_dict()

    def load_state_dict(self, state: Mapping[str, np.ndarray]) -> None:
        self._counts.load_state_dict(state)
        self._save_counts()

    def close(self) -> None:
        self._save_counts()
        for file in (self._layers, self._indices, self._accumulated):
            if file is not None:
                file.close()

    def _save_counts(self) -> None:
        started = self._clock()
        with self._tolerating(COUNTS) as path, replacing(path) as draft, ZipFile(draft, "w") as archive:
            for name, array in self.state_dict().items():  # as np.savez, which would copy them
                with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                    npy.write_array_header_1_0(file, npy.header_data_from_array_1_0(array))
                    file.write(array.data)
        now = self._clock()
        self._next_save = now + max(SAVE_SECONDS, (now - started) / SAVE_COST)

    @contextmanager
    def _tolerating(self, name: str) -> Iterator[Path]:
        try:
            yield self._path / name
        except OSError as error:
            if not self._warned:
                logger.warning(
                    "Cannot write %s (%s). The run goes on without it.", self._path / name, error.strerror
                )
            self._warned = True


class ShareCounts:
    """Parameter i was shared `dense_rounds + counts[i]` times in `rounds` rounds.

    A node that always sends everything holds no array. Others start at one byte per parameter.
    """

    def __init__(self, length: int) -> None:
        self._length = length
        self._counts: np.ndarray = np.zeros(0, np.uint8)
        self._rounds = 0
        self._dense_rounds = 0
        self._headroom = 0  # rounds that can pass before a count could overflow

    def resize(self, length: int) -> None:
        self._length = length
        if len(self._counts):
            self._counts = np.pad(self._counts[:length], (0, max(0, length - len(self._counts))))

    def add(self, indices: np.ndarray | None) -> None:
        self._rounds += 1
        if indices is None:
            self._dense_rounds += 1
        elif len(indices):
            if not self._headroom:
                self._make_room()
            self._headroom -= 1
            np.add.at(self._counts, indices, self._counts.dtype.type(1))  # same dtype: the fast path

    def state_dict(self) -> dict[str, np.ndarray]:
        """No copy."""
        return {"counts": self._counts, "rounds": np.array([self._rounds, self._dense_rounds])}

    def load_state_dict(self, state: Mapping[str, np.ndarray]) -> None:
        counts = np.asarray(state["counts"])
        self._counts = counts.astype(np.min_scalar_type(counts.max(initial=0)))
        self._rounds, self._dense_rounds = np.asarray(state["rounds"]).tolist()
        self._headroom = 0

    def _make_room(self) -> None:
        if not len(self._counts):
            self._counts = np.zeros(self._length, np.uint8)
        largest = int(self._counts.max())
        # The margin keeps this scan of the whole array rare when a count sits just under the limit.
        self._counts = self._counts.astype(np.min_scalar_type(largest + 32), copy=False)
        self._headroom = np.iinfo(self._counts.dtype).max - largest
