"""docs/recipes/teacher.md in Lightning."""

import lightning as L
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

from curry_train.tasks.teacher import CROP, Networks, neighbour_accuracy, random_crop, tones


class BYOL(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = Networks()
        self.seen = []

    def training_step(self, batch):
        signals, _ = batch
        predicted = self.model.predictor(self.model.student(random_crop(signals)))
        loss = 2 - 2 * F.cosine_similarity(predicted, self.model.teacher(random_crop(signals))).mean()
        self.log("train/loss", loss)
        return loss

    @torch.no_grad()
    def on_train_batch_end(self, *_):
        self.model.follow_student(0.05 * (1 - self.global_step / self.trainer.max_steps))

    def validation_step(self, batch):
        signals, pitch = batch
        self.seen.append((self.model.student(signals[:, :CROP]), pitch))

    def on_validation_epoch_end(self):
        features, labels = self.all_gather([torch.cat(parts) for parts in zip(*self.seen)])
        self.log("val/neighbour_accuracy", neighbour_accuracy(features.flatten(0, -2), labels.flatten()))
        self.seen.clear()

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=1e-2)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.max_steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


L.seed_everything(0)
checkpoint = ModelCheckpoint("teacher", monitor="val/neighbour_accuracy", mode="max", save_last=True)
trainer = L.Trainer(max_steps=600, callbacks=[checkpoint])
trainer.fit(BYOL(), DataLoader(tones(4096), 64, shuffle=True), DataLoader(tones(512), 64), ckpt_path="last")
