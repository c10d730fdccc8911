"""What the rules measure of all nodes' sums, in a fixed order so that all machines get the same bits."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from decentralized.algorithms.mixing.aggregator import Heard
from decentralized.compiled import DoublesOut, Floats, FloatsOut, Ints, compiled, floats

_BLOCK = 512  # coordinates, so that a block of all nodes stays in the cache


class Survey(NamedTuple):
    """A number for each node. Its gap is its sum less the model's."""

    distance: np.ndarray  # the gap's length
    ahead: np.ndarray  # its part in the direction in which the model has moved
    agreement: np.ndarray  # of the sum's signs with the majority's, from −1 to 1


def survey(heard: Heard, margin: int) -> Survey:
    """A sign counts where it has won by `margin` nodes or more, and the more so the more clearly."""
    total, found = floats(heard.total), np.zeros((len(heard.nodes), 4))
    _survey(floats(heard.sums).ravel(), total, margin, found.ravel())
    squares, along, agreed, voted = found.T
    return Survey(np.sqrt(squares), along / (length(total) or 1.0), agreed / np.maximum(voted, 1))


def length(vector: np.ndarray) -> float:
    return float(np.sqrt(np.square(vector, dtype=np.float64).sum()))


def bucket_distances(heard: Heard, buckets: list[np.ndarray]) -> list[float]:
    """From the model's sum to the mean sum of each bucket of rows."""
    sums, total = floats(heard.sums).ravel(), floats(heard.total)
    return [_squared_distance(sums, total, rows.astype(np.int64)) ** 0.5 for rows in buckets]


def middle(rows: Tensor, trim: int) -> Tensor:
    """Of each column, the mean without the `trim` highest and the `trim` lowest values."""
    means = np.zeros(rows.shape[1], np.float32)
    _middle(floats(rows).ravel(), len(rows), trim, means)
    return torch.from_numpy(means)


@compiled()
def _survey(sums: Floats, total: Floats, margin: int, found: DoublesOut) -> None:
    """Each place in a block has its own running sum, which is as fast as a free order."""
    size, nodes = len(total), len(found) // 4
    lanes, all_votes = np.zeros((nodes, 2, _BLOCK), np.float32), np.empty(_BLOCK, np.int32)
    for at in range(0, size, _BLOCK):
        common = total[at : at + _BLOCK]
        votes = all_votes[: len(common)]
        votes[:] = 0
        for node in range(nodes):
            row = sums[node * size + at : node * size + at + len(common)]
            assert len(row) == len(votes)
            for i in range(len(row)):
                votes[i] += np.int32(row[i] > 0) - np.int32(row[i] < 0)
        for i in range(len(votes)):
            votes[i] *= abs(votes[i]) >= margin
        for node in range(nodes):
            row = sums[node * size + at : node * size + at + len(common)]
            squares, along = lanes[node, 0, : len(row)], lanes[node, 1, : len(row)]
            assert len(row) == len(common) == len(votes) == len(squares) == len(along)
            for i in range(len(row)):
                gap = row[i] - common[i]
                squares[i] += gap * gap
                along[i] += gap * common[i]
            agreed = voted = np.int32(0)
            for i in range(len(row)):
                vote = np.int32(votes[i] * (np.int32(row[i] > 0) - np.int32(row[i] < 0)))
                agreed += vote
                voted += abs(vote)
            found[4 * node + 2] += agreed
            found[4 * node + 3] += voted
    for node in range(nodes):
        for i in range(_BLOCK):
            found[4 * node] += lanes[node, 0, i]
            found[4 * node + 1] += lanes[node, 1, i]


@compiled()
def _squared_distance(sums: Floats, total: Floats, rows: Ints) -> float:
    size, lanes, gaps = len(total), np.zeros(_BLOCK, np.float32), np.empty(_BLOCK, np.float32)
    for at in range(0, size, _BLOCK):
        common = total[at : at + _BLOCK]
        gap, squares = gaps[: len(common)], lanes[: len(common)]
        gap[:] = 0
        for node in rows:
            row = sums[node * size + at : node * size + at + len(common)]
            assert len(row) == len(common) == len(gap)
            for i in range(len(row)):
                gap[i] += row[i] - common[i]
        assert len(gap) == len(squares)
        for i in range(len(gap)):
            squares[i] += gap[i] * gap[i]
    return lanes.astype(np.float64).sum() / len(rows) ** 2


@compiled()
def _insert(block: FloatsOut, rows: int, given: Floats, carried: FloatsOut) -> None:
    """Into the block's first `rows`, whose columns are sorted."""
    assert len(given) <= len(carried)
    for i in range(len(given)):
        carried[i] = given[i]
    for place in range(rows + 1):
        row = block[place * _BLOCK : (place + 1) * _BLOCK]
        assert len(row) == len(carried)
        for i in range(len(row)):
            one, other = row[i], carried[i]
            stays = (one < other) & (place < rows)
            row[i], carried[i] = one if stays else other, other if stays else one


@compiled()
def _middle(rows: Floats, count: int, trim: int, means: FloatsOut) -> None:
    """An insertion sort with no branch, of a block of columns at once."""
    size, block, carried = len(means), np.zeros(count * _BLOCK, np.float32), np.zeros(_BLOCK, np.float32)
    for at in range(0, size, _BLOCK):
        mean = means[at : at + _BLOCK]
        for row in range(count):
            _insert(block, row, rows[row * size + at : row * size + at + len(mean)], carried)
        for row in range(trim, count - trim):
            kept = block[row * _BLOCK : row * _BLOCK + len(mean)]
            assert len(kept) == len(mean)
            for i in range(len(mean)):
                mean[i] += kept[i]
    means /= np.float32(count - 2 * trim)
