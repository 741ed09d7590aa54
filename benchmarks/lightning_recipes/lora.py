"""docs/recipes/lora.md in Lightning."""

from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader
from transformers import AutoTokenizer

from curry_train.tasks.lora import with_adapters

NAME = "distilbert/distilgpt2"


class LoRA(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = with_adapters(NAME).train()
        self.strict_loading = False

    def training_step(self, batch):
        loss = self.model(**batch).loss
        self.log("train/loss", loss)
        return loss

    def validation_step(self, batch):
        tokens = int(batch["attention_mask"][:, 1:].sum())
        self.log("val/loss", self.model(**batch).loss, batch_size=tokens, sync_dist=True)

    def on_save_checkpoint(self, checkpoint):
        checkpoint["state_dict"] = {name: p for name, p in checkpoint["state_dict"].items() if "lora_" in name}

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=2e-3)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.max_steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def collate(texts):
    batch = tokenizer(texts, padding=True, truncation=True, max_length=256, return_tensors="pt")
    return {**batch, "labels": batch.input_ids.masked_fill(batch.attention_mask == 0, -100)}


L.seed_everything(0)
tokenizer = AutoTokenizer.from_pretrained(NAME)
tokenizer.pad_token = tokenizer.eos_token
lines = Path("texts.txt").read_text("utf-8").splitlines()
texts = [line + tokenizer.eos_token for line in lines if line]
train = DataLoader([text for at, text in enumerate(texts) if at % 10], 4, shuffle=True, collate_fn=collate)
checkpoint = ModelCheckpoint("lora", monitor="val/loss", save_last=True)
trainer = L.Trainer(max_steps=12, val_check_interval=12, callbacks=[checkpoint])
trainer.fit(LoRA(), train, DataLoader(texts[::10], 4, collate_fn=collate), ckpt_path="last")
