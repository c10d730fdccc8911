"""Sorted indices as entropy-coded gaps.

A byte b < 255 skips b positions and names the next one. The byte 255 skips 255 and names none.
"""

import numpy as np

from decentralized.codecs.entropy import Buffer, compress, decompress
from decentralized.compiled import Bytes, BytesOut, Ints, IntsOut, compiled, ints
from decentralized.errors import WireError

SKIP = 255


def encode_indices(indices: np.ndarray) -> bytes:
    """`indices` must be strictly increasing."""
    symbols = np.empty(len(indices) and len(indices) + int(indices[-1]) // SKIP, np.uint8)
    return compress(symbols[: _write_gaps(ints(indices), symbols)])


def decode_indices(data: Buffer, length: int) -> np.ndarray:
    """Strictly increasing int64 indices, all below `length`."""
    symbols = decompress(data, most=length)
    indices = np.empty(len(symbols), np.int64)
    count, last = _read_gaps(symbols, indices)
    if last >= length:
        raise WireError(f"index {last} is outside a vector of {length}")
    return indices[:count]


@compiled()
def _write_gaps(indices: Ints, symbols: BytesOut) -> int:
    """Returns the number of symbols."""
    count, last = 0, -1
    for index in indices:
        assert index > last, "indices must be strictly increasing"
        while index - last > SKIP:
            symbols[count] = SKIP
            count, last = count + 1, last + SKIP
        symbols[np.uint64(count)] = index - last - 1
        count, last = count + 1, index
    return count


@compiled()
def _read_gaps(symbols: Bytes, indices: IntsOut) -> tuple[int, int]:
    """Returns the number of indices, and the last position that was named or skipped."""
    count, last = 0, -1
    for symbol in symbols:
        named = symbol != SKIP
        last += symbol + named
        indices[np.uint64(count)] = last
        count += named
    return count, last
