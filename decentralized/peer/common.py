"""Rounds in which every node adds every node's update to one common model."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import zip_longest
from typing import Any

import msgpack
import torch
from torch import Tensor

from decentralized.algorithms.flat import raw_bytes
from decentralized.algorithms.model import FlatModel, Layer
from decentralized.errors import NodeError, WireError
from decentralized.peer.catching_up import Head
from decentralized.peer.connection import Connection
from decentralized.peer.exchange import NOTHING
from decentralized.peer.hooks import HookList
from decentralized.peer.updates import UpdateExchange
from decentralized.protocol.actions import Backlog, Fetched, Request, Wanted
from decentralized.protocol.history import Base, History
from decentralized.protocol.message import unpack
from decentralized.protocol.rounds import AHEAD
from decentralized.protocol.routes import CLOSING, FINISHED
from decentralized.protocol.transfer import COMMON

_LARGE = 2**24  # bytes in a model whose updates would pile up at the inner nodes of a tree


class CommonExchange(UpdateExchange):
    """Besides its rounds: the start, catching up, weights that the user sets, the end, and the state."""

    def __init__(self, model: FlatModel, hooks: HookList, connection: Connection) -> None:
        super().__init__(model, hooks, connection)
        self._saved: Any = None  # the history that goes with a loaded state
        self._proposal: dict[Layer, Tensor] = {}  # the weights that were set after the last step
        self._meeting: ExitStack | None = None
        self.undo()

    def enter(self) -> None:
        if self.alone:
            return
        self._make_room()
        history = self._rounds.read_history(self._saved) if self._saved else self._new_history(0, 0)
        self._rounds.spool, self._rounds.digests = (
            self.connection.spool,
            self._common.digests("frozen")[0].hex(),
        )
        self._rounds.routes.on_tree = self._uses_a_tree()
        self._rounds.start(history, self.late)

    def act(self, action: Request) -> None:
        if isinstance(action, Backlog):
            with self._changing():
                self._take(action.until)
        elif isinstance(action, Fetched):
            try:
                with action.file:
                    self._adopt(action)
            except WireError as error:
                self._machine.links.refuse(action.neighbour, error)
        elif isinstance(action, Wanted) and action.kind == COMMON and self._rounds.is_started:
            about = [self._rounds.history.state(), self._rounds.routes[self._node].digest]
            with self._vectors.unfolded():
                self._lend(action, self._common.pieces(about, action.name))
        else:
            if self._meeting:  # it may want the weights
                self._meeting.close()
            super().act(action)

    def restart(self) -> None:
        self._sharing.restart()
        self._buffers.vector.copy_(self.model.buffers.read())
        self._common.changed(frozen=True)
        self._saved = None
        self._ground()
        self._vectors.lead = 0.0
        self.undo()

    @contextmanager
    def meeting(self) -> Iterator[None]:
        """The steps are carried over once, however often z changes, so that timing changes no bit."""
        try:
            with ExitStack() as self._meeting:
                yield
        finally:
            self._meeting = None

    def _replace(self, together: bool) -> None:
        if together or self.late or not self.is_ending:
            return super()._replace(together)
        self._proposal = {layer: t.detach().to("cpu", copy=True) for layer, t in self.model.tensors().items()}
        self._buffers.settle()

    def line_up(self, round: int) -> None:
        self.wait(self._rounds.await_meeting())
        with self._changing():
            self._take(round)
            self._ground()
        self._heard.clear()
        self.connection.send_update(round, 0, 0.0, b"", b"")  # so that the others know its round

    def land(self) -> None:
        if self._flying:
            self._await_flying()
            with self._changing():
                self._take_flying()

    def round_to_join(self, round: int) -> int:
        furthest = self._rounds.furthest_round() if self.connection.settings.mode == "sync" else 0
        return furthest - 1 if furthest > round + AHEAD else round

    def is_deserted(self) -> bool:
        training, routes = self._rounds.training(), self._rounds.routes
        return len(training) < len(routes.via) and all(routes[node].late for node in training)

    def conclude(self, closing: bool) -> None:
        if self.alone:
            return
        if self._buffers.differ():  # as after a pass with no steps
            self.begin(self._machine.membership.next, 0, moved=False)
        self._vectors.unfold()
        self._ground()
        self._is_open = True
        self._rounds.enter(CLOSING if closing else FINISHED)
        self._common.changed(frozen=True)
        if not self.wait(self._rounds.conclude(self._final_digest)):
            if self._machine.links.hurried:
                raise KeyboardInterrupt
            self.connection.recorder.event(
                "unmatched", None, "it ends with its own model: some node is stuck"
            )
        self._take(math.inf)
        self._sharing.accumulator.zero_()
        self._vectors.lead = 0.0
        self._buffers.settle()
        self._settle()

    def rewound(self) -> None:
        if not self.alone:
            with self._changing():
                self._ground()
                self._replaced()

    def state_dict(self) -> dict[str, Any]:
        """With overlap it waits for the round that is on its way, and keeps that unapplied."""
        if self._flying:
            self._await_flying()
        history = bytearray(msgpack.packb(None if self.alone else self._rounds.history.state(self._flying)))
        own = {
            "history": torch.frombuffer(history, dtype=torch.uint8),
            "layers": [list(layer) for layer in self.model.layers],
            "buffer layers": [list(layer) for layer in self.model.buffer_layers],
            "peers": list(self._peers),
            "idle": sorted(self._idle_nodes),
            "heard": [[node, *told] for node, told in self._heard.items()],
            "replaced": self._was_replaced,
            "flying": self._flying,
        }
        return super().state_dict() | {"common": own | self._buffers.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        own = state["common"]
        self._lay_out(
            *([Layer(n, tuple(shape), t) for n, shape, t in own[key]] for key in ("layers", "buffer layers"))
        )
        super().load_state_dict(state)
        self._saved, self._flying = unpack(raw_bytes(own["history"])), own["flying"]
        self._idle_nodes = set(own["idle"])
        self._peers.clear()
        self._peers.extend(own["peers"])
        self._heard, self._was_replaced = {node: (w, skew) for node, w, skew in own["heard"]}, own["replaced"]
        self._buffers.load_state_dict(own)
        self._common.changed(frozen=True)
        self.undo()

    @contextmanager
    def _changing(self) -> Iterator[None]:
        """Of z. Between two rounds, the steps so far are carried over to the model as it then stands."""
        with ExitStack() as own:
            if not self._is_open:
                (stack := self._meeting or own).enter_context(self._vectors.carrying())
                stack.callback(setattr, self, "_is_open", False)
                self._is_open, self._x = True, None
            yield

    def _extend(self, added: Mapping[Layer, Tensor]) -> None:
        """Nodes that do the same in the same round have the same z again. Any other fetches one's."""
        model = self.model
        if self.hooks.why_layers_are_fixed() or not (added or model.gained):
            return super()._extend(added)
        self._ground()
        self._lay_out([*model.layers, *added], [*model.buffer_layers, *model.gained])
        self._replaced()

    def _lay_out(self, layers: Sequence[Layer], buffer_layers: Sequence[Layer]) -> None:
        """The vectors keep what they have of these layers. z takes the others from the model."""
        model, sharing, correction = self.model, self._sharing, self.hooks.learner
        if (layers, buffer_layers) == (model.layers, model.buffer_layers):
            return
        if self._meeting:
            self._meeting.close()
        self._vectors.unfold()
        old, before = self._vectors, dict(zip(model.layers, model.weights.spans, strict=True))
        with self._buffers.laying_out():
            model.lay_out(layers, buffer_layers)

        def carried(vector: Tensor, into: Tensor) -> Tensor:
            for layer, span in zip(layers, model.weights.spans, strict=True):
                if layer in before:
                    into[span] = vector[before[layer]]
            return into

        sharing.lay_out(carried(old.z, model.weights.copy(old.z.device)))
        carried(old.e, sharing.accumulator)
        if correction.shift is not None:
            correction.shift = carried(correction.shift, torch.zeros_like(sharing.z))
        correction.begin(self._machine.membership.next)
        self._vectors.lead, self._x, self._pull, self._guess = old.lead, None, None, None
        self.indices, self.resting = NOTHING, []
        self._common.changed(frozen=True)
        self._rounds.digests = self._common.digests("frozen")[0].hex()
        self._make_room()
        self.connection.recorder.lay_out(sharing.segments)

    def _uses_a_tree(self) -> bool:
        """On one machine no link is slow, and the CPU that a packet takes counts for more than any load."""
        config, network = self.connection.config, self.connection.settings
        is_plain = network.lockstep and not (network.emulated or network.overlap)
        return config.host.is_whole and is_plain and self.model.nbytes < _LARGE

    def _replaced(self) -> None:
        self._common.changed()
        self._rounds.adopt(
            self._new_history(self._rounds.history.base.generation + 1, self._machine.membership.next)
        )

    def _new_history(self, generation: int, round: int) -> History:
        return History(Base(generation, self._common.digest(), round), self._rounds.depth)

    def _final_digest(self) -> bytes:
        """All nodes have finished. Weights that were set at the end count, unless others trained on since."""
        proposal, self._proposal = self._proposal, {}
        rounds = (entry.round for entry in self._rounds.history.latest.values())
        if proposal and max(rounds, default=0) > self._machine.membership.next:
            self.connection.recorder.event(
                "overruled", None, "it set its weights at its end, but others trained on"
            )
        elif proposal:
            for layer, tensor in self.model.tensors().items():
                tensor.data.copy_(proposal.get(layer, tensor))
            super()._replace(together=False)
        self._rounds.digests = b"".join(self._common.digests()).hex()
        return self._common.digest()

    def _adopt(self, fetched: Fetched) -> None:
        rounds, before = self._rounds, self._rounds.history
        head = self._common.read_head(fetched.file, self._machine.links.limit)
        match head.about:
            case [state, bytes() as digest]:
                history = rounds.read_history(state, self._machine.links.limit)
            case _:
                raise WireError("a common model of the wrong shape")
        if head.parts is None or [*history.rank(), digest] <= [
            *before.rank(),
            rounds.routes[self._node].digest,
        ]:
            rounds.ask_again()
            return
        if head.layers != self.model.layers and (reason := self.hooks.why_layers_are_fixed()):
            odd = next(a or b for a, b in zip_longest(head.layers, self.model.layers) if a != b)
            raise NodeError(
                f"with {reason}, all nodes must train the same layers, made in the same order. "
                f"They differ at {odd.name!r:.80}."
            )
        layout = self.model.layers, self.model.buffer_layers
        self._lay_out(head.layers, head.buffer_layers)
        try:
            self._take_over(fetched, head, history)
        except WireError:
            self._lay_out(*layout)
            raise

    def _take_over(self, fetched: Fetched, head: Head, history: History) -> None:
        rounds, before = self._rounds, self._rounds.history
        with self._changing():
            self._common.read_parts(fetched.file, head)
            if history.rank() != before.rank():
                detail = "took a neighbour's common model in place of its own"
                self.connection.recorder.event("joined", None, detail)
                self._was_replaced, self._vectors.ahead = True, None
                self._sharing.accumulator.zero_()
                self._sharing.sent.clear()
                if history.base.generation != before.base.generation:
                    self.hooks.correction.forget()
                rounds.adopt(history)
