"""The privacy account on disk, apart from the checkpoints so that no resume turns it back."""

import json
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from decentralized.atomic import replacing
from decentralized.errors import InputError, NodeError
from decentralized.records.folder import FORMAT, NodeFolder, read_versioned

T = TypeVar("T")


class AccountFile:
    def __init__(self, folder: NodeFolder) -> None:
        self._path = folder.path / "privacy.json"

    def read(self, parse: Callable[[Any], T]) -> T | None:
        if not self._path.exists():
            return None
        try:
            return parse(read_versioned(self._path))
        except InputError as error:
            problem = str(error)
        except ValueError:
            problem = f"{self._path}: holds no valid account"
        raise NodeError(f"{problem}. The privacy spent so far is unknown, so the node stops.")

    def write(self, values: Mapping[str, Any]) -> None:
        try:
            with replacing(self._path, durable=True) as temporary:
                temporary.write_text(json.dumps({"format": FORMAT, **values}))
        except OSError as error:
            raise NodeError(f"cannot write {self._path}, so no update may leave: {error.strerror}") from None
