"""Users' text files that may be compressed."""

import bz2
import gzip
import lzma
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import zstandard

from decentralized.errors import InputError
from decentralized.textfile import MIB, decode_text, read_text

_DAMAGED = (
    OSError,
    EOFError,
    RuntimeError,
    zlib.error,
    lzma.LZMAError,
    zstandard.ZstdError,
    zipfile.BadZipFile,
)


def _only_member(path: Path) -> Any:
    with zipfile.ZipFile(path) as archive:
        files = [name for name in archive.namelist() if not name.endswith("/")]
        shown = [
            name for name in files if not any(part.startswith((".", "__MACOSX")) for part in Path(name).parts)
        ]
        if len(shown) != 1:
            raise InputError(f"{path}: holds {len(shown)} files, not one. Unpack it first.")
        return archive.open(shown[0])


OPENERS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".gzip": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": zstandard.open,
    ".zip": _only_member,
}


def read_unpacked(path: str | Path, max_bytes: int) -> str:
    """As `read_text`. The suffix tells whether the file is compressed, and `max_bytes` bounds its content."""
    if not (opener := OPENERS.get(Path(path).suffix.lower())):
        return read_text(path, max_bytes=max_bytes)
    content = bytearray()
    try:
        with opener(Path(path).expanduser()) as file:
            while len(content) <= max_bytes and (piece := file.read(MIB)):
                content += piece
    except _DAMAGED as error:
        raise InputError(f"{path}: cannot unpack: {getattr(error, 'strerror', None) or error}") from None
    if len(content) > max_bytes:
        raise InputError(f"{path}: unpacks to more than the limit of {max_bytes // MIB} MiB")
    if content[257:262] == b"ustar" or content.startswith((b"PK\x03\x04", b"PAR1")):
        raise InputError(f"{path}: holds an archive or a binary file, not text. Unpack it first.")
    return decode_text(bytes(content), path)
