"""Simulated networks, through the public names alone, on quadratics whose optimum is known."""

import math
from collections import defaultdict

import numpy as np
import torch

import decentralized
from decentralized.topology import make_graph
from decentralized.topology.schedule import OnePeer

ONE_WAY = OnePeer(make_graph("exponential", 4))  # a schedule that changes, and is directed


class Notes(decentralized.Callback):
    """What happened to one node, in all its lives. `rounds` are its rows, each with `round` and `time`."""

    def __init__(self):
        self.rounds, self._peers = [], []

    def started(self, peer):
        self._peers += [peer] * (peer not in self._peers)

    def after_round(self, peer):
        self.rounds.append({"round": peer.round, "time": peer.seconds, **peer.metrics})

    @property
    def events(self):
        return [event for peer in self._peers for event in peer.events]

    def about(self, kind):
        return [event.neighbour for event in self.events if event.kind == kind]


class Vector(torch.nn.Module):
    def __init__(self, start):
        super().__init__()
        self.x = torch.nn.Parameter(torch.as_tensor(start, dtype=torch.float32).clone())


class Quadratics:
    """Node i minimises ½ Σ a_i (x − b_i)². `skew` is how far the b_i lie from each other."""

    def __init__(self, nodes, length=40, skew=1.0, seed=0):
        rng = np.random.default_rng(seed)
        self.a = torch.tensor(rng.uniform(0.5, 2, (nodes, length)), dtype=torch.float32)
        self.b = torch.tensor(rng.normal(size=length) + skew * rng.normal(size=(nodes, length))).float()
        self.length = length

    def optimum(self, nodes=None):
        a, b = (self.a, self.b) if nodes is None else (self.a[nodes], self.b[nodes])
        return (a * b).sum(0) / a.sum(0)

    def gradient(self, node, x):
        return self.a[node] * (x.detach() - self.b[node])


class Network:
    """`tables` are arguments of `join` at every node, and `arguments(node)` gives a node more of its own.

    A step takes 10 virtual milliseconds, unless `simulation` says otherwise.
    """

    def __init__(self, nodes=5, graph="ring", seed=0, simulation=None, arguments=None, out=None, **tables):
        self.nodes, self.tables, self._arguments = nodes, tables, arguments or (lambda node: {})
        self._place = {"nodes": nodes, "graph": graph, "seed": seed, "simulation": simulation, "out": out}
        self.notes = defaultdict(Notes)
        self.models, self.peers, self.finished = {}, {}, {}  # the last says when, in virtual seconds

    def join(self, model, optimizer=None, **arguments):
        node = decentralized.rank()
        arguments = self.tables | self._arguments(node) | arguments
        arguments["callbacks"] = [*arguments.get("callbacks", ()), self.notes[node]]
        self.models[node] = model
        self.peers[node] = decentralized.join(model, optimizer, **arguments)
        return self.peers[node]

    def trainer(self, problem, rounds, *, lr=0.02, steps=2, states=None, after_round=None):
        """A node's script: gradient descent. `rounds` is a number, or a function of the node."""

        def script():
            node, model = decentralized.rank(), Vector(torch.zeros(problem.length))
            optimizer = torch.optim.SGD(model.parameters(), lr=lr, foreach=False)
            own = {"rounds": rounds(node) if callable(rounds) else rounds, "state": states and states[node]}
            with self.join(model, optimizer, local_steps=steps, **own) as peer:
                while not peer.done:
                    for _ in range(steps):
                        model.x.grad = problem.gradient(node, model.x)
                        optimizer.step()
                    if after_round:
                        after_round(peer)
            self.finished[node] = peer.seconds

        return script

    def run(self, script):
        self.results = decentralized.simulate(script, **self._place)
        return self

    def train(self, problem, rounds, **options):
        return self.run(self.trainer(problem, rounds, **options))

    def weights(self, nodes=None):
        return torch.stack([self.models[node].x.detach() for node in nodes or range(self.nodes)])

    def error(self, optimum, nodes=None):
        """The root mean square distance of the nodes from `optimum`."""
        return math.sqrt(float((self.weights(nodes) - optimum).square().mean()))
