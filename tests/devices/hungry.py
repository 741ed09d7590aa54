"""Set-ups that fill a device's memory, each in another way."""

import torch
import torch.nn.functional as F
from setups import Setup
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def _classifier(model, x, y, batch_size, optimizer=None, loss_fn=F.cross_entropy):
    held_out = 2 * batch_size
    train = DataLoader(TensorDataset(x[held_out:], y[held_out:]), batch_size, shuffle=True)
    val = DataLoader(TensorDataset(x[:held_out], y[:held_out]), batch_size)
    # Fused, as train.py makes it. The other kinds take more memory, which would make the comparison easier.
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), fused=True)
    return Setup(model, train, val, optimizer, loss_fn)


def _convolutions(width, depth, batch_size):
    layers = []
    for inputs in [3] + [width] * (depth - 1):
        layers += [nn.Conv2d(inputs, width, 3, padding=1, bias=False), nn.BatchNorm2d(width), nn.ReLU()]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 4))
    y = torch.randint(4, (640,))
    x = torch.randn(640, 3, 32, 32) + 0.5 * torch.randn(4, 3, 1, 1)[y]
    return _classifier(model, x, y, batch_size)


def activations():
    return _convolutions(width=8, depth=6, batch_size=64)


def activations_of_a_cheap_model(batch_size=96):
    """Init would like a far larger batch for it."""
    return _convolutions(width=8, depth=2, batch_size=batch_size)


def _wide():
    model = nn.Sequential(nn.Linear(64, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 4))
    x = torch.randn(1024, 64)
    return model, x, x[:, :4].argmax(1)


def weights_under_adam():
    return _classifier(*_wide(), batch_size=32)


def weights_under_sgd():
    model, x, y = _wide()
    return _classifier(model, x, y, 32, torch.optim.SGD(model.parameters(), 0.05))


class LanguageModel(nn.Module):
    def __init__(self, vocabulary, width, depth, length):
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Embedding(length, width)
        layer = nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, batch_first=True, norm_first=True)
        self.body = nn.TransformerEncoder(layer, depth, nn.LayerNorm(width), enable_nested_tensor=False)
        self.head = nn.Linear(width, vocabulary)

    def forward(self, ids):
        mask = nn.Transformer.generate_square_subsequent_mask(ids.shape[1], device=ids.device)
        hidden = self.tokens(ids) + self.positions.weight[: ids.shape[1]]
        return self.head(self.body(hidden, mask, is_causal=True))


def _language(vocabulary, depth):
    length = 32
    ids = torch.randint(1, 4, (400, length + 1)).cumsum(1) + torch.randint(vocabulary, (400, 1))
    ids %= vocabulary

    def loss_fn(scores, labels):
        return F.cross_entropy(scores.flatten(0, 1), labels.flatten())

    model = LanguageModel(vocabulary, 32, depth, length)
    return _classifier(model, ids[:, :-1], ids[:, 1:], 32, loss_fn=loss_fn)


def attention():
    return _language(vocabulary=100, depth=4)


def scores_over_a_large_vocabulary():
    return _language(vocabulary=2000, depth=1)


HUNGRY = [
    activations,
    activations_of_a_cheap_model,
    weights_under_adam,
    weights_under_sgd,
    attention,
    scores_over_a_large_vocabulary,
]
