"""One common model, which every node builds from the same sparse updates."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from decentralized.algorithms.hooks import Step, restored, saved
from decentralized.algorithms.parts import Payload
from decentralized.algorithms.sharing.moments import SecondMoments
from decentralized.algorithms.sharing.signs import SignedTopK
from decentralized.algorithms.sparse import SMALLEST_MESSAGE
from decentralized.algorithms.vectors.device import Selection, Vectors
from decentralized.algorithms.vectors.host import HostVectors

BETA = 0.88  # higher forgets less of what was not sent, and sends it later
MOST_LEAD, MOST_LATER = 0.2, 0.3  # ρ on alike data, and on skewed data
MOST_GAIN = 2.3
GUESS = 0.6  # with overlap, the share of its own g q that a node takes for the updates on their way
FEWER_BYTES = 100  # than whole models to each neighbour
LEAST_BUDGET = 12_000  # bytes a round, so that a small model shares a larger part

_HEADERS = 125  # bytes that an update takes beside its payload, if it travels in a packet of its own
_SIGNATURE = 66  # and in an open network
_MOST_DEGREE = 4  # the default graph's. More neighbours bring no larger budget, and so take no more memory.
_FEW = 500  # values. Beyond these and a quarter of the model, one magnitude would not fit them all.
_MANY = 16  # nodes. With more, updates would get too small, so the budget grows a little.
_NOTHING = Selection(np.empty(0, np.int64), np.empty(0, bool), np.empty(0, np.float32), 0.0)


class Sent(NamedTuple):
    """What a node must know of its own update when that round's updates are added."""

    gain: float
    own: float  # q = own · u, times the share of the nodes whose updates arrive


class Broadcast(SignedTopK):
    """Each node sends the top-k of its accumulated change to all, and all add up the same updates.

        e = β e + (y − x)
        q = signs(top-k(e));  e −= q
        u = g q / n;  send u
        z += Σ_j u_j;  x = z + ρ e

    n counts the nodes that train. β forgets what has waited too long, and g = ‖e‖ / ‖top-k(e)‖ makes up for
    that, up to a limit: it is 1 when all is sent. Starting ahead of z damps what the delay would make
    oscillate, so ρ grows with g. The higher the data's skew s, the more of ρ e waits for the second step.
    """

    class Settings(SignedTopK.Settings):
        def correction(self) -> dict[str, object]:
            return {"method": "drift", "kappa": 0.1, "leak": 0.02}

        def copies(self, neighbours: int, nodes: int) -> int:
            return nodes - 1

    common = True
    settings: Settings
    accumulator: Tensor  # e
    resident: ClassVar[tuple[str, ...]] = ("z", "accumulator")
    state: ClassVar[tuple[str, ...]] = (*resident, "k", "later", "skew", "moments")

    skew = 0.0  # s, from 0 to 1. The exchange sets it.
    later = 0.0  # ρ after the first step
    apart = 0.0  # about ‖x − z‖

    def lay_out(self, x: Tensor) -> None:
        """It keeps `x` as z, on whichever device that is."""
        super().lay_out(x)
        settings, context = self.settings, self.context
        assert context.model
        self.z = x
        kind = HostVectors if x.is_cpu and x.dtype == torch.float32 else Vectors
        self.vectors = kind(context.model.weights, x, self.accumulator, self.signs)
        self.sent: dict[int, Sent] = {}  # by round
        self._fixed = settings.alpha and self.k
        if not (settings.alpha or settings.budget):
            self.k = self.most = min(len(x), max(len(x) // 4, _FEW))
        self.moments = SecondMoments(context)
        nodes = 2 if context.is_open else context.size  # no update is larger than one of two nodes
        self.resize(nodes, 0)
        payload = self.room or 2 * self.k + len(x) // 100
        self.largest = payload + self.moments.size + self.signs.smallest  # bytes
        self.resize(nodes, 4 * len(context.model.buffers))
        self.k = min(self.k, self.room + self.moments.size) if self.room else self.k

    @property
    def detour(self) -> tuple[Tensor, float] | None:  # type: ignore[override]
        return (self.accumulator, self.later) if self.later else None

    @property
    def alike(self) -> float:
        """1 on alike data, and 0 on skewed data."""
        return min(1.0, max(0.0, 2.6 - 4 * self.skew))

    def resize(self, nodes: int, buffers: int) -> None:
        """Divide the budget among the updates of so many nodes, each with so many bytes of buffers."""
        context, others = self.context, max(1, nodes - 1)
        if self._fixed:
            room = 0
        elif budget := self.settings.budget:
            room = max(budget // others - buffers, SMALLEST_MESSAGE)
        else:
            degree = min(others if context.is_open else context.degree, _MOST_DEGREE)
            total = max(4 * len(self.z) * degree / FEWER_BYTES, LEAST_BUDGET)
            total *= max(1.0, nodes / _MANY) ** 0.25
            each = 0.98 * total / others - _HEADERS - _SIGNATURE * context.is_open
            room = max(int(max(each - buffers, each / 2)), self.signs.smallest)
        self.moments.resize(room or int(self._fixed or 0))
        self.room = room - self.moments.size if room else None

    def before_step(self, step: Step) -> None:
        self.moments.optimizer = step.optimizers

    def accumulate(self, shift: Tensor | None, owed: float, keep: float) -> None:
        """e = β e + (y − x). In the same pass, the correction's `shift` fades to `keep` of itself."""
        self.vectors.accumulate(BETA, shift, owed, self.moments.factors(), keep)

    def share(self, round: int, weight: float, present: float) -> tuple[Payload, np.ndarray]:
        """The update and its indices. `weight` is 1 / n or less, and with 0 it sends nothing.

        `present` is the share of those n whose updates arrive.
        """
        vectors, gain = self.vectors, 1.0
        payload, chosen = self.fit(self._encode) if weight else self._encode(0)
        if weight:
            if len(chosen.indices):
                vectors.recognize(payload)
            squares = vectors.squares()
            gain = min(MOST_GAIN, math.sqrt(squares / (chosen.squares or math.inf)) or 1.0)
            detours = self.can_detour and not vectors.weights.is_coarse
            alike = self.alike if detours else 1.0
            delay = (gain - 1) / (MOST_GAIN - 1)
            vectors.lead, self.later = MOST_LEAD * delay * alike, MOST_LATER * delay * (1 - alike)
            self.apart = vectors.lead * math.sqrt(max(0.0, squares - chosen.squares))
            scales = self.signs.scales(chosen.indices, chosen.sums * np.float32(gain * weight))
            vectors.apply(
                payload := {**payload, "scales": scales}, [(self.accumulator, -1 / (gain * weight))]
            )
        self.sent = {last: sent for last, sent in self.sent.items() if last == round - 1}
        self.sent[round] = Sent(gain, present / (gain * weight) if weight else 0.0)
        return {**payload, "moments": self.moments.tell(round)}, chosen.indices

    def receive(self, node: int, update: Payload, pull: tuple[Tensor, float, int] | None = None) -> None:
        """From any node, this one included. It goes into z at once.

        `pull` is a vector, a factor and a round. Over all of that round's updates, the vector gets the factor
        times (1 + 2 s) (mean_j q_j − q): skewed data need a stronger correction.
        """
        targets = [(self.z, 1.0)]
        if pull and (sent := self.sent.get(pull[2])):
            share = 1 / sent.gain - sent.own * (node == self.context.node)
            targets.append((pull[0], pull[1] * (1 + 2 * self.skew) * share))
        self.moments.check(update["moments"])
        self.vectors.apply(update, targets)
        self.moments.hear(node, update["moments"])

    def public(self) -> list[Tensor]:
        """What else all nodes have alike. It travels with z, and is written in place."""
        return []

    def restart(self) -> None:
        """The weights were set, and are the common model now."""
        self.vectors.unfold()
        self.vectors.ahead = None
        self.vectors.weights.copy_into(self.z)
        self.accumulator.zero_()

    def state_dict(self) -> dict[str, Any]:
        ahead, under = self.vectors.ahead, self.vectors.under
        guess = ahead and [{name: np.frombuffer(part, np.uint8) for name, part in ahead[0].items()}, ahead[1]]
        own = {"lead": self.vectors.lead, "sent": {last: list(sent) for last, sent in self.sent.items()}}
        return super().state_dict() | own | saved({"ahead": guess, "under": under}, "ahead")

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        under = state["under"] and [part.to(self.z.device, copy=True) for part in state["under"]]
        self.vectors.under = (under[0], under[1]) if under else None
        guess, self.vectors.lead = restored(state["ahead"]), state["lead"]
        self.vectors.ahead = guess and ({name: part.tobytes() for name, part in guess[0].items()}, guess[1])
        self.sent = {last: Sent(*sent) for last, sent in state["sent"].items()}

    def _encode(self, k: int) -> tuple[Payload, Selection]:
        chosen = self.vectors.select(k) if k else _NOTHING
        return self.signs.encode(*chosen[:3]), chosen
