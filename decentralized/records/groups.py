"""With whom a node has masked its update in each round, kept apart from the checkpoints."""

from collections.abc import Iterable

from decentralized.errors import NodeError
from decentralized.records.folder import NodeFolder, read_versioned, write_versioned

_MOST = 1000  # stretches of rounds


class GroupFile:
    """A resume repeats rounds. With another group, the two sums would differ by one node's update."""

    def __init__(self, folder: NodeFolder | None) -> None:
        self._path = folder and folder.path / "groups.json"
        self._stretches: list[list] = []  # each with its first round, its last, and the members
        if self._path and self._path.exists():
            self._stretches = read_versioned(self._path).get("groups", [])

    def admit(self, round: int, group: Iterable[int]) -> bool:
        """False if the node has sent that round to another group. Otherwise it is on record now."""
        members, stretches = sorted(group), self._stretches
        for first, last, earlier in reversed(stretches):
            if first <= round <= last:
                return earlier == members
        if stretches and stretches[-1][1:] == [round - 1, members]:
            stretches[-1][1] = round
        else:
            stretches[:] = [*stretches[-_MOST:], [round, round, members]]
        if self._path:
            try:
                write_versioned(self._path, {"groups": stretches})
            except OSError as error:
                raise NodeError(
                    f"cannot write {self._path}, so no update may leave: {error.strerror}"
                ) from None
        return True
