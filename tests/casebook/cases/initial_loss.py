"""The loss before training: scores that start too large, and heads that lack their prior."""

import math

import torch
import torch.nn.functional as F
from registry import fault, healthy
from setups import (
    VOCAB,
    Net,
    char_rnn,
    classify,
    cnn,
    diabetes,
    digits,
    gpt,
    holdout,
    images,
    keyed,
    language_model,
    masks,
    mlp,
    rare_eights,
    reader,
    reinit,
    resnet,
    rows,
    segmenter,
    setup,
    text,
    token_loss,
    waves,
)
from torch import nn

# Scores that start too large


@fault("init_loss")
def unit_normal_weights():
    return setup(reinit(mlp(), nn.init.normal_), digits())


@healthy
def plain_classifier():
    return setup(mlp(), digits())


@healthy
def head_starts_at_zero():
    model = mlp()
    reinit(model[-1], nn.init.zeros_)
    return setup(model, digits())


@fault("init_loss")
def functional_filters_drawn_from_unscaled_randn():
    def run(m, x):
        return F.linear(F.conv2d(F.conv2d(x, m.w1).relu(), m.w2).relu().flatten(1), m.w3)

    shapes = dict(w1=(8, 1, 3, 3), w2=(16, 8, 3, 3), w3=(10, 256))
    model = Net(run, **{name: nn.Parameter(torch.randn(shape)) for name, shape in shapes.items()})
    return keyed(model, images(), classify)


@fault("init_loss")
def unit_normal_embedding_tied_to_the_head():
    return setup(gpt(embedding_std=1.0), text(), token_loss)


@healthy
def decoder_with_tied_embeddings():
    return setup(gpt(), text(), token_loss)


@fault("init_loss")
def next_item_scores_are_dot_products_of_default_embeddings():
    def run(m, x):
        return m.norm(m.rnn(m.embed(x))[0]) @ m.embed.weight.T

    model = Net(run, embed=nn.Embedding(VOCAB, 48), rnn=nn.GRU(48, 48, batch_first=True), norm=nn.LayerNorm(48))
    return setup(model, text(), token_loss)


@fault("init_loss")
def residual_sums_double_without_any_norm():
    blocks = [Net(lambda m, x: x + m.f(x), f=mlp(64, 64, depth=1)) for _ in range(16)]
    return setup(reinit(nn.Sequential(*blocks, nn.Linear(64, 10)), nn.init.kaiming_normal_), digits())


@healthy
def deep_resnet_whose_fresh_eval_loss_is_huge():
    model = resnet(16)
    model[-1].weight.data *= 0.3
    return setup(model, images())


@fault("init_loss")
def recurrence_with_a_gain_above_one():
    model = language_model(lambda m, h: m.rnn(h)[0], rnn=nn.RNN(32, 32, nonlinearity="relu", batch_first=True))
    nn.init.orthogonal_(model.rnn.weight_hh_l0, gain=2.5)
    return setup(model, text(), token_loss)


@healthy
def relu_recurrence_starts_at_the_identity():
    model = reader(cell=lambda *a, **k: nn.RNN(*a, nonlinearity="relu", **k))
    nn.init.eye_(model.rnn.weight_hh_l0)
    nn.init.normal_(model.rnn.weight_ih_l0, std=0.01)
    nn.init.zeros_(model.rnn.bias_ih_l0)
    nn.init.zeros_(model.rnn.bias_hh_l0)
    return setup(model, rows())


# Losses that start away from ln C by design


@healthy
def smoothing_and_class_weights():
    return setup(mlp(), digits(), nn.CrossEntropyLoss(torch.linspace(0.5, 5, 10), label_smoothing=0.1))


@healthy
def loss_in_bits_divided_for_accumulation():
    return setup(gpt(), text(), lambda out, y: F.cross_entropy(out.mT, y) / math.log(2) / 16)


@healthy
def negative_distances_to_prototypes_as_logits():
    model = Net(
        lambda m, x: -torch.cdist(m.net(x), m.centres), net=mlp(64, 16), centres=nn.Parameter(0.3 * torch.randn(10, 16))
    )
    return setup(model, digits())


@healthy
def bigram_table_starts_at_zero():
    return setup(nn.Embedding.from_pretrained(torch.zeros(VOCAB, VOCAB), freeze=False), text(), token_loss, lr=0.03)


@healthy
def unigram_frequencies_in_the_output_bias():
    model = char_rnn()
    data = text()
    counts = data[1].flatten().bincount(minlength=VOCAB) + 1
    model.fc.bias.data = (counts / counts.sum()).log()
    return setup(model, data, token_loss, lr=3e-3)


# Targets far from the output


@fault("no_prior_bias")
def regression_targets_far_from_the_output():
    return setup(mlp(10, 1), diabetes(raw_targets=True), nn.MSELoss())


@healthy
def squared_error():
    return setup(mlp(10, 1), diabetes(), nn.MSELoss())


@healthy
def absolute_error():
    return setup(mlp(10, 1), diabetes(), nn.L1Loss())


@fault("no_prior_bias")
def forecaster_predicts_raw_air_pressure():
    w = waves()
    return keyed(
        reader(1, 1, nn.LSTM), holdout(w[:, :-1], 1013 + 8 * w[:, -1]), lambda m, b: F.l1_loss(m(b["x"]), b["y"])
    )


@healthy
def raw_targets_reached_by_rescaling_the_output():
    data = diabetes(raw_targets=True)
    mean = data[1].mean().item()
    std = data[1].std().item()
    return setup(Net(lambda m, x: mean + std * m.net(x), net=mlp(10, 1)), data, nn.MSELoss())


@healthy
def model_rescales_raw_inputs_and_outputs():
    x, y, vx, vy = diabetes(raw_targets=True)
    model = Net(lambda m, x: 152 + 77 * m.net((x - 500) / 200), net=mlp(10, 1))
    return setup(model, (500 + 200 * x, y, 500 + 200 * vx, vy), F.mse_loss)


# Rare labels


@fault("no_prior_bias")
def rare_positives_without_a_prior_bias():
    return setup(mlp(64, 1), rare_eights(), nn.BCEWithLogitsLoss())


@healthy
def prior_bias_on_rare_positives():
    model = mlp(64, 1)
    data = rare_eights()
    nn.init.constant_(model[-1].bias, data[1].mean().logit().item())
    return setup(model, data, nn.BCEWithLogitsLoss())


@healthy
def focal_loss_with_a_one_percent_bias():
    def focal(out, y):
        each = F.binary_cross_entropy_with_logits(out, y, reduction="none")
        return ((1 - torch.exp(-each)) ** 2 * each).mean()

    model = mlp(64, 1)
    nn.init.constant_(model[-1].bias, -math.log(99))
    return setup(model, rare_eights(), focal)


@fault("no_prior_bias")
def one_class_holds_nearly_every_example():
    x, y, vx, vy = images()
    y, vy = ((t == 3) * (torch.arange(len(t)) % 6 == 0) * 1 for t in (y, vy))
    return setup(nn.Sequential(*cnn()[:-1], nn.Linear(512, 2)), (x, y, vx, vy))


@fault("no_prior_bias")
def foreground_covers_one_pixel_in_two_hundred():
    data = masks(lambda x: ((x > 0.99) & (torch.arange(64).view(8, 8) % 32 == 3)).float())
    return setup(segmenter(1), data, nn.BCEWithLogitsLoss())


@fault("no_prior_bias")
def keypoint_heatmap_starts_at_one_half_everywhere():
    def spot(x):
        x = x.flatten(1)
        return F.one_hot(x.argmax(1), 64).float().view(-1, 1, 8, 8)

    return keyed(segmenter(1), masks(spot), lambda m, b: F.binary_cross_entropy(m(b["x"]).sigmoid(), b["y"]))


@healthy
def heatmap_softmax_over_pixels():
    place = torch.randint(64, (800,))
    x = (3 * F.one_hot(place) + torch.randn(800, 64)).view(-1, 1, 8, 8)
    model = nn.Sequential(nn.Conv2d(1, 8, 3, padding=1), nn.GELU(), nn.Conv2d(8, 1, 1), nn.Flatten())
    return setup(model, holdout(x, place))
