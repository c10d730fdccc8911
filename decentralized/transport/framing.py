"""A packet as ZeroMQ's frames.

libzmq takes only a whole frame for a sign of life. So a packet travels in slices that even a slow link
carries well within a heartbeat's timeout. An empty frame stands between its header and its chunk.
"""

from collections.abc import Sequence

from decentralized.codecs.entropy import Buffer

LARGEST_FRAME = 2**17
_CURVE_OVERHEAD = 33  # bytes a frame: command name, nonce, flags and authenticator


def slice_size(timeout: float) -> int:
    """Heartbeats time out after half of `timeout`, so the slowest link that works carries 2 kB/s."""
    return min(max(int(1000 * timeout), 2**9), LARGEST_FRAME // 2)


def sliced(parts: Sequence[Buffer], size: int) -> Sequence[Buffer]:
    if len(parts) == 1 and len(parts[0]) <= size:
        return parts
    frames: list[Buffer] = []
    for part in parts:
        frames += [b"", *(memoryview(part)[start : start + size] for start in range(0, len(part), size))]
    return frames[1:]


def joined(frames: Sequence[Buffer]) -> Sequence[Buffer]:
    if len(frames) == 1:
        return frames
    parts: list[list[Buffer]] = [[]]
    for frame in frames:
        parts[-1].append(frame) if len(frame) else parts.append([])
    return [slices[0] if len(slices) == 1 else b"".join(slices) for slices in parts]


def wire_size(frames: Sequence[Buffer], *, encrypted: bool) -> int:
    """With ZMTP's flags and length, and with CURVE."""
    sizes = [len(frame) + _CURVE_OVERHEAD * encrypted for frame in frames]
    return sum(size + (2 if size < 256 else 9) for size in sizes)
