import pytest
import torch

import decentralized

accelerate = pytest.importorskip("accelerate")


def test_join_takes_what_accelerate_has_prepared():
    def script():
        accelerator, model = accelerate.Accelerator(cpu=True), torch.nn.Linear(4, 2)
        model, optimizer, loader = accelerator.prepare(
            model, torch.optim.SGD(model.parameters(), lr=0.1), torch.utils.data.DataLoader(torch.randn(7, 4))
        )
        with decentralized.join(model, optimizer, local_steps=2) as peer:
            for x in list(loader):
                accelerator.backward(model(x).square().mean())
                optimizer.step()
                optimizer.zero_grad()
        return peer.round, model.weight.tolist()

    accelerate.state.AcceleratorState._reset_state(True)  # an earlier test may have set it up otherwise
    first, second = decentralized.simulate(script, 2)
    assert first == second and first[0] == 3
