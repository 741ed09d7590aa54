"""docs/recipes/finetune.md in Lightning."""

import lightning as L
import timm
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader, WeightedRandomSampler
from torchmetrics.classification import MulticlassAUROC

from curry_train.tasks.finetune import surfaces


class Scratches(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=2)
        self.auroc = MulticlassAUROC(2)

    def training_step(self, batch):
        images, labels = batch
        loss = F.cross_entropy(self.model(images), labels)
        self.log("train/loss", loss)
        return loss

    def score(self, batch, split):
        images, labels = batch
        scores = self.model(images)
        self.auroc.update(scores, labels)
        self.log_dict({f"{split}/loss": F.cross_entropy(scores, labels), f"{split}/auroc": self.auroc}, sync_dist=True)

    def validation_step(self, batch):
        self.score(batch, "val")

    def test_step(self, batch):
        self.score(batch, "test")

    def configure_optimizers(self):
        body = [p for name, p in self.model.named_parameters() if not name.startswith("fc.")]
        optimizer = torch.optim.AdamW([{"params": body}, {"params": self.model.fc.parameters(), "lr": 1e-2}], lr=1e-3)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.max_steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


L.seed_everything(0)
examples = surfaces(1000)
labels = examples.tensors[1]
train = DataLoader(examples, 16, sampler=WeightedRandomSampler(1 / labels.bincount()[labels], len(labels)))
checkpoint = ModelCheckpoint("finetune", monitor="val/auroc", mode="max", save_last=True)
trainer = L.Trainer(max_steps=20, val_check_interval=20, callbacks=[checkpoint])
trainer.fit(Scratches(), train, DataLoader(surfaces(200), 16), ckpt_path="last")
trainer.test(dataloaders=DataLoader(surfaces(200), 16), ckpt_path="best")
