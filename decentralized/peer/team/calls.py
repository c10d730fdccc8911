"""A call that all ranks make: the first does the work, and the others serve it until it returns or raises."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from decentralized.errors import DivergedError, Finished, HandshakeError, InputError, NodeError
from decentralized.peer.team.crew import Crew

_KINDS = (DivergedError, HandshakeError, NodeError, InputError, Finished, KeyboardInterrupt)  # narrow first


class Calls:
    """A service is a function that every rank has under the same name. It may use collectives."""

    def __init__(self, crew: Crew) -> None:
        self.crew, self.services = crew, dict[str, Callable[..., Any]]()
        self.is_inside = False
        self.is_alone = False  # the first rank works, and the others wait

    def make(self, name: str, act: Callable[[list[Any]], Any], given: Any = None) -> Any:
        """The first rank acts on what each has `given`. Returns its result there, and None elsewhere."""
        if self.is_inside:
            raise NodeError(f"peer.{name} was called inside another call. A callback has a peer of its own.")
        givens = self.meet(name, given)
        self.is_inside = True
        try:
            return self._serve() if self.crew.rank else self._lead(act, givens)
        finally:
            self.is_inside = self.is_alone = False

    def meet(self, name: str, given: Any = None) -> list[Any]:
        """What each rank has given, if all have come to the same call."""
        heard = self.crew.gather([name, given])
        for rank, (theirs, _) in enumerate(heard):
            if theirs != heard[0][0]:
                self.crew.close()
                raise NodeError(
                    f"the ranks of a node must make the same calls, but rank 0 has come to {heard[0][0]} "
                    f"and rank {rank} to {theirs}"
                )
        return [given for _, given in heard]

    def everyone(self, service: str, *arguments: Any) -> Any:
        """For the first rank, inside a call. Returns what its own service has returned."""
        self.crew.tell(["serve", service, arguments])
        self.is_alone = False
        try:
            return self._run(service, arguments)
        finally:
            self.is_alone = True

    def _lead(self, act: Callable[[list[Any]], Any], givens: list[Any]) -> Any:
        self.is_alone = True
        try:
            result = act(givens)
        except BaseException as error:
            kind = next((at for at, kind in enumerate(_KINDS) if isinstance(error, kind)), None)
            text = f"the node's first rank has raised {type(error).__name__}: " * (kind is None) + str(error)
            with suppress(NodeError):
                self.crew.tell(["raise", _KINDS.index(NodeError) if kind is None else kind, text])
            raise
        self.crew.tell(["return"])
        return result

    def _serve(self) -> None:
        while True:
            match self.crew.tell():
                case ["serve", service, arguments]:
                    self._run(service, arguments)
                case ["raise", kind, text]:
                    raise _KINDS[kind](text) if text else _KINDS[kind]
                case _:
                    return

    def _run(self, service: str, arguments: Any) -> Any:
        """A rank that fails cannot know in which collective the others wait, so it hangs up."""
        try:
            if service not in self.services:
                raise InputError(f"all ranks of a node need the argument {service}, and this one lacks it")
            return self.services[service](*arguments)
        except BaseException:
            self.crew.close()
            raise


def pooled(weighted: list[tuple[float, Mapping[str, float]]]) -> dict[str, float]:
    """Each number's mean over the ranks that have it and a weight."""
    means = {}
    for name in dict.fromkeys(name for _, numbers in weighted for name in numbers):
        terms = [(weight, numbers[name]) for weight, numbers in weighted if weight and name in numbers]
        total = sum(weight for weight, _ in terms)
        means[name] = sum(weight * value for weight, value in terms) / total if total else float("nan")
    return means
