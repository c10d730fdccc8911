"""Choosing coordinates: the largest, or some at random."""

import mmap

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from decentralized.compiled import Floats, FloatsOut, IntsOut, compiled, floats

_SAMPLE = 4096
_LONG = 2**18


def count(alpha: float, length: int) -> int:
    return min(length, max(1, round(alpha * length)))


def largest(scores: np.ndarray, k: int, *, zeros: bool = True) -> np.ndarray:
    """The sorted indices of the k largest |scores|, exactly, with ties going to the lower index.

    Without `zeros`, it may leave out those that are zero.
    """
    scores = floats(scores)
    indices, magnitudes = _candidates(scores, k, zeros) or (np.arange(len(scores)), np.abs(scores))
    if len(indices) <= k:
        return indices
    if len(indices) > _LONG:  # then a second pass over the scores is better than a copy
        magnitudes.partition(len(magnitudes) - k)
        cut = magnitudes[-k]
        np.abs(scores.take(indices, out=magnitudes, mode="clip"), out=magnitudes)
    else:
        cut = np.partition(magnitudes, len(magnitudes) - k)[-k]
    return indices[: _keep_largest(indices, magnitudes, cut, k)]


def sampled_threshold(length: int, k: int) -> tuple[int, int] | None:
    """A stride and a rank: a few more than k scores lie over that one of the sample. None if too few do."""
    stride = length // _SAMPLE
    if stride < 4:
        return None
    stride = min(stride, 256) | 1
    while stride % 3 == 0 or stride % 5 == 0 or stride % 7 == 0:  # or it may follow one column of a layer
        stride += 2
    expected = k / stride
    rank = int(expected + 4 * expected**0.5) + 2
    return (stride, rank) if rank < length // stride else None


def _scratch(length: int, dtype: type) -> np.ndarray:
    """A long one has pages of its own. On the heap, its room would be split up and not used again."""
    size = length * np.dtype(dtype).itemsize
    return (
        np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), dtype)
        if length > _LONG
        else np.empty(length, dtype)
    )


def _candidates(scores: np.ndarray, k: int, zeros: bool) -> tuple[np.ndarray, np.ndarray] | None:
    """A few more than the k largest, by a threshold that a sample suggests; None if that fails.

    Partitioning these is ten times faster than partitioning everything.
    """
    if not (sampled := sampled_threshold(len(scores), k)):
        return None
    stride, rank = sampled
    sample = np.abs(scores[::stride])
    sample.partition(len(sample) - rank)
    room = 2 * (rank + 8) * stride
    indices, magnitudes = _scratch(room, np.int64), _scratch(room, np.float32)
    if (found := _find_over(scores, cut := sample[-rank], indices, magnitudes)) < 0:
        return None
    if found >= k or not (
        cut or zeros
    ):  # or all that are not zero, as when few rows of an embedding have moved
        return indices[:found], magnitudes[:found]
    if not _find_equal(scores, cut, indices[found:k]):
        return None
    indices = np.sort(indices[:k])
    return indices, np.abs(scores[indices])


@compiled()
def _find_equal(scores: Floats, magnitude: float, indices: IntsOut) -> bool:
    """Whether there are enough of that magnitude to fill `indices`, from the lowest on."""
    found = 0
    for i in range(len(scores)):
        if found < len(indices) and abs(scores[i]) == magnitude:
            indices[found], found = i, found + 1
    return found == len(indices)


@compiled()
def _find_over(scores: Floats, threshold: float, indices: IntsOut, magnitudes: FloatsOut) -> int:
    """Returns how many |scores| are over the threshold, or −1 if there is no room for them.

    It compares 64 at once, into the bits of one word, because a branch for each would be mispredicted.
    """
    found = 0
    for start in range(0, len(scores), 64):
        if found + 64 > len(indices):
            return -1
        block, over = scores[start : start + 64], 0
        for i in range(len(block)):
            over |= (abs(block[i]) > threshold) << i
        while over:
            i = trailing_zeros(over)  # type: ignore[call-arg]
            indices[found], magnitudes[found] = start + i, abs(block[i])
            found, over = found + 1, over ^ (1 << i)
    return found


@compiled()
def _keep_largest(indices: IntsOut, magnitudes: Floats, cut: float, k: int) -> int:
    """Moves to the front those over the cut, and the first of those at it: k in all, unless some are NaN."""
    ties, kept = k, 0
    for i in range(len(magnitudes)):
        ties -= magnitudes[i] > cut
    for i in range(len(magnitudes)):
        tied = (magnitudes[i] == cut) & (ties > 0)
        indices[np.uint64(kept)] = indices[i]
        kept, ties = kept + ((magnitudes[i] > cut) | tied), ties - tied
    return kept


def drawn(seed: int, k: int, length: int) -> np.ndarray:
    """k sorted indices that `seed` names: one from each of k even stretches, all turned by one offset.

    Each coordinate has the chance k / length. Only PCG64's raw output is used, which NumPy keeps the
    same from version to version.
    """
    raw = (np.random.PCG64(seed).random_raw(k + 1) >> np.uint64(1)).astype(np.int64)
    edges = np.arange(k + 1) * length // k
    indices = edges[:-1] + raw[:-1] % np.diff(edges) + raw[-1] % length
    wrapped = np.searchsorted(indices, length)
    return np.concatenate([indices[wrapped:] - length, indices[:wrapped]])


def round_seed(seed: int, node: int, round: int) -> int:
    """A node's own randomness for one round. It needs no state, so it survives a resume."""
    return int(np.random.SeedSequence([seed, node, round]).generate_state(1, np.uint64)[0])
