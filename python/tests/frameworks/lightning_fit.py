"""Trains a small model with Lightning, which picks Gloo unless it is given a backend's name."""

import sys

import lightning
import torch
from lightning.pytorch.strategies import DDPStrategy
from torch import nn


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers, self.losses = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 1)), []

    def training_step(self, points):
        loss = nn.functional.mse_loss(self.layers(points), points.prod(dim=1, keepdim=True))
        self.losses.append(self.trainer.strategy.reduce(loss.detach().clone()).item())
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.02)


lightning.seed_everything(0)
strategy = DDPStrategy(process_group_backend=sys.argv[1]) if sys.argv[1:] else "ddp"
trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy=strategy, max_epochs=2, barebones=True)
model = Regression()
trainer.fit(model, torch.utils.data.DataLoader(torch.rand(1024, 2) * 2 - 1, batch_size=32))
if trainer.is_global_zero:
    print("result:", model.losses)
