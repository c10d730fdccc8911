"""What nodes do together between rounds: meeting to pool numbers, and saying that they have finished."""

from typing import Any

from decentralized.protocol.actions import Procedure
from decentralized.protocol.broadcast import Flood
from decentralized.protocol.links import Links
from decentralized.protocol.message import is_count

_LEFT = "left"


class Meetings:
    """Each meeting is a numbered topic of the broadcast. Nobody waits for the rounds of a node in one."""

    def __init__(self, links: Links, flood: Flood) -> None:
        self.count = 0  # of those that this node has been to
        self.rounds: dict[int, int] = {}  # after which each node came to the last one
        self._links, self._flood = links, flood
        self._waiting: tuple[Any, dict[int, int]] = None, {}

    def meet(self, round: int, value: Any) -> Procedure[dict[int, tuple[int, Any]]]:
        """Every node's round and value. Nodes that have finished, or cannot be reached, are missing."""
        number, heard = max(self.count + 1, self._latest()), None
        while heard is None:
            gathering = self._flood.all_gather(f"meeting {number}", [round, value])
            try:
                while until := next(gathering):
                    if self._latest() > number:  # after a fault, the others are further
                        number = self._latest()
                        break
                    yield until
            except StopIteration as end:
                heard = end.value
        self._close(number)
        values = self._flood.by_node(heard)
        answers = {node: (said[0], said[1]) for node, said in values.items() if _is_answer(said)}
        self.rounds = {node: last for node, (last, _) in answers.items()}
        return answers

    def sit_out(self) -> None:
        """For a node that has finished: let any meeting go on without it."""
        if (number := self._latest()) > self.count:
            self._flood.publish(f"meeting {number}", {self._links.node: None})
            self._close(number)

    def waiting(self) -> dict[int, int]:
        """The nodes that are in a meeting which this one has yet to come to, each with its last round."""
        if (number := self._latest()) <= self.count:
            return {}
        if self._waiting[0] != (heard := self._flood.heard(f"meeting {number}")):
            self._waiting = (
                heard,
                {node: said[0] for node, said in self._flood.by_node(heard).items() if _is_answer(said)},
            )
        return self._waiting[1]

    def tick(self) -> None:
        """A node passes these topics on although it has said nothing in them."""
        for name in self._flood.unopened():
            if name == _LEFT or _number(name) == self._latest() > 0:
                for earlier in [
                    each for each in self._flood.names() if 0 < _number(each) < _number(name) - 1
                ]:
                    self._flood.forget(earlier)
                self._flood.publish(name, {})

    def say_finished(self, round: int) -> None:
        self._flood.publish(_LEFT, {self._links.node: round})
        self._flood.relay()

    def finished(self) -> dict[int, int]:
        """The nodes that have said so, each with its last round."""
        lasts = self._flood.by_node(self._flood.heard(_LEFT))
        return {node: round for node, round in lasts.items() if is_count(round)}

    def _latest(self) -> int:
        return max(map(_number, self._flood.names()), default=0)

    def _close(self, number: int) -> None:
        """The last one is kept, for neighbours that are still in it."""
        self.count = number
        for name in self._flood.names():
            if 0 < _number(name) < number:
                self._flood.forget(name)


def _number(topic: str) -> int:
    digits = topic.removeprefix("meeting ")
    return int(digits) if digits != topic and digits.isdecimal() else 0


def _is_answer(said: Any) -> bool:
    return isinstance(said, list) and len(said) == 2 and is_count(said[0])
