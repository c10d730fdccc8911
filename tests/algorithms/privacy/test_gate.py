import math

import pytest
import torch

from tests.network import Network, Vector

SECRET = 3  # the coordinate that only round 2 touches


def audit(before, after):
    return {"leakage": (after - before).abs().max()}


def run(privacy, gradient, rounds, optimizer=torch.optim.SGD, audit=audit, **tables):
    network = Network(2, audit=audit, privacy=privacy, **tables)

    def program():
        model = Vector(torch.zeros(8))
        stepper = optimizer(model.parameters())
        with network.join(model, stepper, local_steps=2) as peer:
            while peer.round < rounds:
                model.x.grad = gradient(peer)
                stepper.step()

    return network.run(program)


def withheld(network):
    return [row["round"] for row in network.notes[0].rounds if row["withheld"]]


def with_a_secret(peer):
    gradient = torch.tensor([0.01, -0.02, 0.03, 0, 0, 0, 0, 0])
    gradient[SECRET] = 100 * (peer.rank == 0 and peer.round + 1 == 2)
    return gradient


@pytest.mark.parametrize("sharing", ["full", "topk", "delta", "choco"])
@pytest.mark.parametrize(
    "optimizer",
    [lambda p: torch.optim.SGD(p, lr=0.1, momentum=0.9), lambda p: torch.optim.Adam(p, lr=0.1)],
    ids=["momentum", "adam"],
)
def test_a_withheld_update_never_leaves_in_a_later_round(sharing, optimizer):
    def audit(before, after):
        return {"leakage": abs(after[SECRET] - before[SECRET])}

    gated = run({"gate": 0.1}, with_a_secret, 12, optimizer, audit, sharing=sharing)
    assert withheld(gated) == [2]
    assert not gated.weights()[:, SECRET].any() and gated.weights()[:, :3].all()
    unguarded = {"method": sharing, "guard": 0}  # the secret is as large as a runaway's step
    measured = run({"audit": True}, with_a_secret, 12, optimizer, audit, sharing=unguarded)
    assert measured.weights()[1, SECRET] != 0 and measured.notes[0].rounds[1]["leakage"] > 0.1


def test_a_quantile_gate_withholds_what_stands_out_from_the_recent_values():
    sizes = [5, 1, 4, 2, 3, 2, 9, 1, math.nan, 1, 3.5]
    table = {"gate_quantile": 0.7, "gate_window": 5}
    network = run(table, lambda peer: torch.full((8,), float(sizes[peer.round])), len(sizes), sharing="full")
    assert withheld(network) == [7, 9, 11]


def test_the_audit_sees_the_update_after_the_noise():
    pytest.importorskip("opacus")
    network = run({"audit": True, "clip": 1e-3, "noise": 1e4}, with_a_secret, 1)
    assert network.notes[0].rounds[0]["leakage"] > 0.1
