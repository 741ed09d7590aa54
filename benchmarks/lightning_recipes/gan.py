"""docs/recipes/gan.md in Lightning."""

import lightning as L
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader
from torchvision.utils import save_image

from curry_train.tasks.gan import Networks, spots

STEPS = 800


class GAN(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = Networks()
        self.automatic_optimization = False

    def critic_loss(self, real):
        on_real = F.softplus(-self.model.critic(real)).mean()
        on_fake = F.softplus(self.model.critic(self.model.generate(len(real)).detach())).mean()
        self.log_dict({"train/critic/real": on_real, "train/critic/fake": on_fake})
        return on_real + on_fake

    def generator_loss(self, real):
        loss = F.softplus(-self.model.critic(self.model.generate(len(real)))).mean()
        self.log("train/generator/loss", loss)
        return loss

    def training_step(self, real):
        losses = [self.critic_loss, self.generator_loss]
        for loss, optimizer, schedule in zip(losses, self.optimizers(), self.lr_schedulers()):
            with self.toggled_optimizer(optimizer):
                optimizer.zero_grad()
                self.manual_backward(loss(real))
                optimizer.step()
            schedule.step()

    def validation_step(self, real):
        distances = torch.cdist(real.flatten(1), self.model.generate(256).flatten(1))
        self.log("val/distance", distances.amin(1).mean(), sync_dist=True)

    def on_validation_epoch_end(self):
        if self.trainer.is_global_zero:
            save_image(self.model.generate(16), f"samples-{self.global_step}.png", normalize=True)

    def configure_optimizers(self):
        critic = torch.optim.AdamW(self.model.critic.parameters(), lr=2e-3, betas=(0.5, 0.999))
        generator = torch.optim.AdamW(self.model.generator.parameters(), lr=1e-3, betas=(0.5, 0.999))
        return [critic, generator], [torch.optim.lr_scheduler.CosineAnnealingLR(o, STEPS) for o in (critic, generator)]


L.seed_everything(0)
checkpoint = ModelCheckpoint("gan", monitor="val/distance", save_last=True)
# Lightning counts a step for each optimizer. Its DDP holds both networks, of which each update uses one.
trainer = L.Trainer(max_steps=2 * STEPS, callbacks=[checkpoint], strategy="ddp_find_unused_parameters_true")
trainer.fit(GAN(), DataLoader(spots(4096), 64, shuffle=True), DataLoader(spots(256), 64), ckpt_path="last")
