"""docs/recipes/seq2seq.md in Lightning."""

import lightning as L
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader
from transformers.trainer_pt_utils import LengthGroupedSampler

from curry_train.tasks.seq2seq import Translator, pad, reversals


class Reverse(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = Translator()

    def loss(self, batch):
        source, so_far, labels = batch
        return F.cross_entropy(self.model(source, so_far).flatten(0, 1), labels.flatten())

    def training_step(self, batch):
        loss = self.loss(batch)
        self.log("train/loss", loss)
        return loss

    def validation_step(self, batch):
        source, _, labels = batch
        right = (self.model.generate(source, labels.shape[1]) == labels) | (labels == -100)
        self.log_dict({"val/loss": self.loss(batch), "val/exact_match": right.all(1).float().mean()}, sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=1e-2)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.max_steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


L.seed_everything(0)
examples = reversals(4096)
sampler = LengthGroupedSampler(32, lengths=[len(source) for source, _ in examples])
train = DataLoader(examples, 32, sampler=sampler, collate_fn=pad)
checkpoint = ModelCheckpoint("seq2seq", monitor="val/exact_match", mode="max", save_last=True)
trainer = L.Trainer(max_steps=400, callbacks=[checkpoint])
trainer.fit(Reverse(), train, DataLoader(reversals(256), 32, collate_fn=pad), ckpt_path="last")
