"""What the nodes have gathered before they had a model. A resumed run must build on the same answers."""

from collections.abc import Mapping

from decentralized.errors import InputError, NodeError
from decentralized.records.folder import NodeFolder, read_versioned, write_versioned


def read_gathered(folder: NodeFolder) -> dict[str, bytes]:
    if not folder.gathered.exists():
        return {}
    try:
        return {
            name: bytes.fromhex(text) for name, text in read_versioned(folder.gathered)["answers"].items()
        }
    except (InputError, LookupError, ValueError, TypeError, AttributeError):
        raise NodeError(f"{folder.gathered} is damaged. Copy it from another node's folder.") from None


def write_gathered(folder: NodeFolder, answers: Mapping[str, bytes]) -> None:
    if answers:
        try:
            write_versioned(
                folder.gathered, {"answers": {name: data.hex() for name, data in answers.items()}}
            )
        except OSError as error:
            raise NodeError(f"cannot write {folder.gathered}: {error.strerror}") from None
