"""docs/recipes/stream.md in Lightning."""

from itertools import islice

import lightning as L
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from curry_train.tasks.stream import Oscillations, network


class Causes(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = network()

    def training_step(self, batch):
        loss = F.mse_loss(self.model(batch[0]), batch[1])
        self.log("train/loss", loss)
        return loss

    def validation_step(self, batch):
        self.log("val/loss", F.mse_loss(self.model(batch[0]), batch[1]), sync_dist=True)

    def train_dataloader(self):
        return StatefulDataLoader(Oscillations(seed=2 + self.global_rank), 32)  # Lightning does not shard a stream

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=1e-2)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.max_steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


L.seed_everything(0)
checkpoint = ModelCheckpoint("stream", monitor="val/loss", save_last=True)
trainer = L.Trainer(max_steps=400, val_check_interval=200, callbacks=[checkpoint])
trainer.fit(Causes(), val_dataloaders=DataLoader(list(islice(Oscillations(seed=1), 256)), 32), ckpt_path="last")
