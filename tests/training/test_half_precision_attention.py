"""torch's own transformer layers validate in half precision."""

import pytest
import torch
from helpers import run
from torch import nn


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True), 1)
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        padding = torch.zeros(x.shape[:2], dtype=torch.bool)
        return self.head(self.encoder(x, src_key_padding_mask=padding))


def test_a_transformer_layer_validates_in_bf16_as_in_fp32():
    losses = []
    for precision in ("fp32", "bf16"):
        options = [f"trainer.precision={precision}", f"run_dir={precision}", "trainer.max_steps=10"]
        losses.append(run(*options, model=f"{__name__}.Encoder")["best"]["val/loss"])
    assert losses[1] == pytest.approx(losses[0], rel=0.05)
    assert torch.backends.mha.get_fastpath_enabled()
