"""Scores and targets whose shapes broadcast, or whose axes do not line up."""

import torch
import torch.nn.functional as F
from registry import fault, healthy
from setups import (
    VOCAB,
    Net,
    cancer,
    char_rnn,
    diabetes,
    digits,
    factorizer,
    friedman,
    from_columns,
    gpt,
    ink,
    keyed,
    language_model,
    masks,
    mlp,
    ratings,
    rows,
    segmenter,
    setup,
    stepped,
    text,
    token_loss,
    two_heads,
    with_targets,
)
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

# Broadcasting


@fault("loss_broadcast")
def column_broadcast_against_flat_targets():
    x, y, vx, vy = diabetes()
    return setup(mlp(10, 1), (x, y[:, 0], vx, vy[:, 0]), nn.MSELoss())


@fault("loss_broadcast")
def flat_predictions_against_a_column_in_huber():
    return setup(mlp(10, 1, nn.Flatten(0)), diabetes(), nn.HuberLoss())


@fault("loss_broadcast")
def hand_written_squared_error_broadcasts():
    return setup(Net(lambda m, x: m.net(x).squeeze(-1), net=mlp(10, 1)), diabetes(), lambda o, y: ((o - y) ** 2).mean())


@healthy
def quantiles_broadcast_on_purpose():
    def pinball(out, y):
        levels = torch.tensor([0.1, 0.5, 0.9])
        return torch.maximum(levels * (y - out), (levels - 1) * (y - out)).mean()

    return setup(mlp(10, 3), diabetes(), pinball)


@fault("loss_broadcast")
def flat_dot_products_minus_a_column_of_ratings():
    data = with_targets(ratings(), lambda y: y[:, None])
    return keyed(factorizer(), data, lambda m, b: ((m(b["x"]) - b["y"]) ** 2).mean(), lr=1e-2)


@healthy
def quantiles_broadcast_against_one_target_on_purpose():
    def pinball(out, y):
        levels = torch.tensor([0.1, 0.5, 0.9])
        error = y - out
        return torch.maximum(levels * error, (levels - 1) * error).mean()

    return setup(mlp(10, 3), friedman(), pinball)


@fault("loss_broadcast")
def auxiliary_regression_head_broadcasts():
    def step(model, batch):
        digit, amount = model(batch["pixels"])
        return F.cross_entropy(digit, batch["digit"]) + F.smooth_l1_loss(amount, batch["ink"])

    x, y, vx, vy = digits()
    return from_columns(two_heads(), {"pixels": (x, vx), "digit": (y, vy), "ink": (ink(x), ink(vx))}, step)


@healthy
def nested_batches_and_two_weighted_heads():
    def loader(x, y, shuffle):
        examples = [
            {"id": f"scan-{i}", "index": i, "halves": list(a.chunk(2)), "goals": {"digit": b, "odd": b % 2.0}}
            for i, (a, b) in enumerate(zip(x, y))
        ]
        return DataLoader(examples, 64, shuffle=shuffle)

    def step(model, batch):
        out = model(*batch["halves"])
        goals = batch["goals"]
        losses = [F.cross_entropy(out[0], goals["digit"]), F.binary_cross_entropy_with_logits(out[1], goals["odd"])]
        return (torch.stack(losses) / model.log_var.exp() + model.log_var).sum()

    x, y, vx, vy = digits()

    def run(m, a, b):
        h = F.relu(m.top(a) + m.bottom(b))
        return m.digit(h), m.odd(h)[:, 0]

    model = Net(
        run,
        top=nn.Linear(32, 96),
        bottom=nn.Linear(32, 96),
        digit=nn.Linear(96, 10),
        odd=nn.Linear(96, 1),
        log_var=nn.Parameter(torch.zeros(2)),
    )
    return stepped(model, loader(x, y, True), step, loader(vx, vy, False))


@fault("loss_broadcast")
def example_weights_broadcast_against_a_column_of_losses():
    def loss(out, y):
        return (F.binary_cross_entropy_with_logits(out, y, reduction="none") * (2 - y[:, 0])).mean()

    return setup(mlp(30, 1), cancer(), loss)


@healthy
def pairwise_ranking_within_the_batch():
    def loss(scores, y):
        return -F.logsigmoid(scores - scores.T)[y > y.T].mean()

    return setup(mlp(10, 1), diabetes(), loss)


@healthy
def pairwise_ranking_compares_every_two_examples():
    def loss(out, y):
        return (F.softplus(out.T - out) * (y > y.T)).sum() / (y > y.T).sum()

    return setup(mlp(10, 1), friedman(), loss)


@fault("loss_broadcast")
def dice_broadcasts_masks_without_a_channel_axis():
    def loss(out, y):
        p = out.sigmoid()
        return 1 - 2 * (p * y).mean() / (p.mean() + y.mean())

    return setup(segmenter(1), masks(lambda x: (x[:, 0] > 0.5).float()), loss)


@healthy
def ordinal_thresholds_share_one_score():
    model = Net(lambda m, x: m.net(x) - m.cuts, net=mlp(10, 1), cuts=nn.Parameter(torch.linspace(-1, 1, 3)))
    data = with_targets(diabetes(), lambda y: (y > torch.tensor([-0.7, 0.0, 0.7])).float())
    return setup(model, data, nn.BCEWithLogitsLoss())


# The class axis


@fault("loss_layout")
def token_scores_reshaped_instead_of_transposed():
    return setup(gpt(), text(), lambda out, y: F.cross_entropy(out.reshape(len(y), VOCAB, -1), y))


@fault("loss_layout")
def class_axis_last_when_length_equals_vocabulary():
    data = tuple(t % 32 for t in text())
    return setup(char_rnn(32), data, nn.CrossEntropyLoss())


@fault("target_outside_domain")
def one_hot_tokens_scored_along_the_time_axis():
    return setup(gpt(), text(), lambda out, y: F.cross_entropy(out, F.one_hot(y, VOCAB).float()))


@fault("loss_layout")
def implicit_log_softmax_axis_on_sequences():
    model = char_rnn(finish=F.log_softmax)  # with three axes the implicit choice is 0
    return setup(model, text(), lambda out, y: F.nll_loss(out.flatten(0, 1), y.flatten()))


@healthy
def ctc_over_strips_of_digits():
    def strips(x, y):
        n = len(x) // 3 * 3
        return x[:n].mT.reshape(-1, 24, 8), y[:n].view(-1, 3) + 1

    def loss(out, y):
        return F.ctc_loss(out.log_softmax(2).transpose(0, 1), y, [24] * len(y), [3] * len(y))

    x, y, vx, vy = rows()
    model = Net(lambda m, x: m.head(m.conv(x.mT).relu().mT), conv=nn.Conv1d(8, 48, 7, padding=3), head=mlp(48, 11))
    return setup(model, (*strips(x, y), *strips(vx, vy)), loss)


@healthy
def ctc_with_time_first_log_probabilities():
    def loss(out, y):
        lengths = torch.ones(len(y), dtype=torch.long)
        return F.ctc_loss(out.log_softmax(-1).transpose(0, 1), y[:, None] + 1, 8 * lengths, lengths)

    model = Net(lambda m, x: m.fc(m.rnn(x)[0]), rnn=nn.GRU(8, 32, batch_first=True), fc=nn.Linear(32, 11))
    return setup(model, rows(), loss, lr=3e-3)


@fault("loss_layout")
def pixel_scores_flattened_with_channels_first():
    data = masks(lambda x: (x[:, 0] * 2.99).long())
    return setup(segmenter(3), data, lambda out, y: F.cross_entropy(out.reshape(-1, 3), y.reshape(-1)))


@fault("loss_layout")
def channel_first_scores_flattened_without_permuting():
    data = masks(lambda x: (x[:, 0] * 2.99).long())
    return setup(segmenter(3), data, lambda out, y: F.cross_entropy(out.reshape(-1, 3), y.reshape(-1)))


# The time axis


@fault("loss_layout")
def time_first_scores_flattened_against_batch_first_targets():
    model = language_model(lambda m, h: m.rnn(h.transpose(0, 1))[0], rnn=nn.GRU(32, 32))
    return setup(model, text(), token_loss)


@healthy
def time_first_batches():
    def collate(examples):
        return tuple(torch.stack(part, 1) for part in zip(*examples))

    data = text()
    x, y, vx, vy = data
    model = Net(
        lambda m, x: m.head(m.rnn(m.tokens(x))[0]),
        tokens=nn.Embedding(VOCAB, 32),
        rnn=nn.LSTM(32, 32),
        head=nn.Linear(32, VOCAB),
    )
    return setup(
        model,
        data,
        token_loss,
        val_data=DataLoader(TensorDataset(vx, vy), 32, collate_fn=collate),
        train_data=DataLoader(TensorDataset(x, y), 32, shuffle=True, collate_fn=collate),
    )


@healthy
def batches_collated_time_first_for_a_default_lstm():
    def collate(items):
        return tuple(torch.stack(column, 1) for column in zip(*items))

    data = text()
    x, y, vx, vy = data
    return setup(
        char_rnn(cell=nn.LSTM, batch_first=False),
        data,
        token_loss,
        lr=3e-3,
        train_data=DataLoader(TensorDataset(x, y), 48, shuffle=True, collate_fn=collate),
        val_data=DataLoader(TensorDataset(vx, vy), 48, collate_fn=collate),
    )
