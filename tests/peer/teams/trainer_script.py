"""A Trainer of two ranks, which runs to its end and then again from its middle."""

import os
from pathlib import Path

import torch
import transformers
from training import bits

from decentralized.huggingface import GossipCallback


class Net(torch.nn.Linear):
    def forward(self, x):
        return {"loss": super().forward(x).square().mean()}


seen = []
for out, checkpoint in (("whole", None), ("resumed", "trainer/checkpoint-4")):
    torch.manual_seed(0)
    model, rows = Net(4, 2), [{"x": x} for x in torch.randn(64, 4)]
    arguments = transformers.TrainingArguments(
        "trainer",
        max_steps=6,
        save_steps=4,
        learning_rate=0.1,
        use_cpu=True,
        report_to="none",
        ddp_backend="gloo",
    )
    gossip = GossipCallback(local_steps=3, out=out)
    transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[gossip]).train(checkpoint)
    seen.append(f"{gossip.peer.members} {gossip.peer.round} {bits(model.state_dict())}")
Path(f"seen{os.environ['RANK']}").write_text("\n".join(seen))
