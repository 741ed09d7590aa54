"""docs/recipes/diffusion.md in Lightning."""

import lightning as L
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import EMAWeightAveraging, ModelCheckpoint
from torch.utils.data import DataLoader
from torchvision.utils import save_image

from curry_train.tasks.diffusion import Denoiser, add_noise, sample, spots


class Diffusion(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = Denoiser()

    def loss(self, images):
        noisy, angle, velocity = add_noise(images)
        return F.mse_loss(self.model(noisy, angle), velocity)

    def training_step(self, images):
        loss = self.loss(images)
        self.log("train/loss", loss)
        return loss

    def validation_step(self, images, index):
        self.log("val/loss", self.loss(images), sync_dist=True)
        if index == 0 and self.trainer.is_global_zero:  # here, the weights are the averaged ones
            save_image(sample(self.model, 16, self.device), f"samples-{self.global_step}.png", normalize=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=3e-3)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.max_steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


L.seed_everything(0)
callbacks = [EMAWeightAveraging(decay=0.999), ModelCheckpoint("diffusion", monitor="val/loss", save_last=True)]
trainer = L.Trainer(max_steps=1000, callbacks=callbacks)
trainer.fit(Diffusion(), DataLoader(spots(4096), 64, shuffle=True), DataLoader(spots(256), 64), ckpt_path="last")
