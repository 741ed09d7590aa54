"""Hand-written losses: their sign, their lower bound, and terms that teach nothing."""

import math

import torch
import torch.nn.functional as F
from registry import fault, healthy
from setups import (
    Net,
    cancer,
    convnet,
    diabetes,
    digits,
    digits_under,
    holdout,
    images,
    jitter,
    keyed,
    masks,
    mlp,
    reader,
    rows,
    segmenter,
    setup,
    with_targets,
)
from torch import nn

# The sign


@fault("loss_sign")
def log_likelihood_without_its_minus_sign():
    return setup(mlp(), digits(), lambda out, y: (F.one_hot(y, 10) * out.log_softmax(1)).sum(1).mean())


@fault("loss_sign")
def hand_written_log_likelihood_lacks_its_minus():
    return setup(convnet(), images(), lambda out, y: out.log_softmax(1).gather(1, y[:, None]).mean())


@fault("loss_sign")
def optimizer_ascends_an_ordinary_loss():
    model = mlp()
    return setup(model, digits(), optimizer=torch.optim.AdamW(model.parameters(), maximize=True))


@healthy
def likelihood_maximized_by_the_optimizer():
    s = digits_under(lambda p: torch.optim.Adam(p, maximize=True))
    s.loss_fn = lambda out, y: out.log_softmax(1).gather(1, y[:, None]).mean()
    return s


@fault("loss_sign")
def dice_score_minimized():
    def dice(out, y):
        return 2 * (out.sigmoid() * y).sum() / (out.sigmoid().sum() + y.sum())

    return setup(segmenter(1), masks(lambda x: (x > 0.5).float()), dice)


@fault("loss_sign")
def dice_score_minimized_as_if_it_were_a_loss():
    def dice(out, y):
        p = out.sigmoid()
        return (2 * (p * y).sum() + 1) / (p.sum() + y.sum() + 1)

    return setup(segmenter(1), masks(lambda x: (x > 0.5).float()), dice)


@healthy
def one_minus_the_batch_correlation():
    return setup(mlp(10, 1), diabetes(), lambda out, y: 1 - torch.corrcoef(torch.cat([out, y], 1).T)[0, 1])


@fault("loss_sign")
def cosine_similarity_minimized():
    x, _, vx, _ = digits()
    return setup(mlp(64, 64), (x, x, vx, vx), lambda out, y: F.cosine_similarity(out, y).mean())


@healthy
def negative_cosine_similarity_to_a_class_vector():
    vectors = torch.randn(10, 16)
    data = with_targets(rows(), lambda y: vectors[y])
    return setup(reader(8, 16), data, lambda out, y: -F.cosine_similarity(out, y).mean())


@fault("loss_sign")
def second_task_subtracted_from_the_total():
    def loss(out, y):
        return F.cross_entropy(out[:, :10], y) - F.binary_cross_entropy_with_logits(out[:, 10], (y % 2).float())

    return setup(mlp(64, 11), digits(), loss)


@healthy
def confidence_penalty_subtracts_the_entropy():
    def loss(out, y):
        return F.cross_entropy(out, y) - 0.1 * torch.distributions.Categorical(logits=out).entropy().mean()

    return setup(mlp(), digits(), loss)


@healthy
def gradient_reversal_before_a_domain_head():
    def step(model, batch):
        h = model.body(batch[0])
        domain = (batch[0][:, 20] > 0).long()
        guess = model.domain(1.1 * h.detach() - h / 10)
        return F.cross_entropy(model.head(h), batch[1]) + F.cross_entropy(guess, domain)

    model = Net(None, body=mlp(64, 96, nn.ReLU(), depth=1), head=nn.Linear(96, 10), domain=nn.Linear(96, 2))
    return setup(model, digits(), step=step)


@healthy
def two_tasks_weighted_by_learned_uncertainty():
    def step(model, batch):
        digit, ink = model(batch["x"])
        losses = torch.stack([F.cross_entropy(digit, batch["y"]), F.mse_loss(ink, batch["x"].mean((1, 2)))])
        return (losses * (-model.log_variance).exp() + model.log_variance).sum()

    model = Net(lambda m, x: m.trunk(x).split([10, 8], 1), trunk=convnet(18), log_variance=nn.Parameter(torch.zeros(2)))
    return keyed(model, images(), step)


# Losses that a constant can win


@fault("loss_degenerate")
def true_class_score_maximized_with_no_softmax():
    return setup(mlp(), digits(), lambda out, y: -out.gather(1, y[:, None]).mean())


@fault("loss_degenerate")
def raw_scores_gathered_as_if_log_probabilities():
    return setup(mlp(), digits(), lambda out, y: -out.gather(1, y[:, None]).mean())


@healthy
def generalized_cross_entropy_on_noisy_labels():
    x, y, vx, vy = digits()
    y = torch.where(torch.rand(len(y)) < 0.3, torch.randint_like(y, 10), y)
    return setup(mlp(), (x, y, vx, vy), lambda out, y: (1 - out.softmax(1).gather(1, y[:, None]) ** 0.7).mean() / 0.7)


@healthy
def multi_class_hinge_on_a_convnet():
    return setup(convnet(), images(), nn.MultiMarginLoss())


@fault("loss_degenerate", missed="loss_sign fires, but the loss is unbounded under either sign")
def residuals_averaged_without_a_square():
    return setup(mlp(10, 1), diabetes(), lambda out, y: (out - y).mean())


@healthy
def density_loss_that_can_go_negative():
    return setup(mlp(10, 2), diabetes(), lambda out, y: F.gaussian_nll_loss(out[:, :1], y, out[:, 1:].exp()))


@healthy
def mixture_density_head():
    def loss(out, y):
        weight, mean, spread = out.chunk(3, 1)
        return -(weight.log_softmax(1) + torch.distributions.Normal(mean, spread.exp()).log_prob(y)).logsumexp(1).mean()

    return setup(mlp(10, 9), diabetes(), loss)


@healthy
def angles_compared_modulo_a_turn():
    angle = 2 * math.pi * torch.rand(1000, 1)
    x = torch.cat([angle.cos(), angle.sin()], 1) + 0.1 * torch.randn(1000, 2)
    return setup(mlp(2, 1), holdout(x, angle), lambda out, y: (1 - (out - y).cos()).mean())


@healthy
def sources_matched_by_their_best_permutation():
    def loss(out, y):
        return torch.minimum((out - y).square().mean(1), (out - y.flip(1)).square().mean(1)).mean()

    x = torch.randn(1000, 6)
    y = torch.stack([x[:, :3].mean(1) + 1, x[:, 3:].mean(1) - 1], 1)
    y = torch.where(torch.rand(1000, 1) < 0.5, y, y.flip(1))
    return setup(mlp(6, 2), holdout(x, y), loss)


@fault("loss_degenerate")
def binary_log_loss_lacks_its_term_for_negatives():
    return setup(mlp(30, 1), cancer(), lambda out, y: -(y * F.logsigmoid(out)).mean())


@healthy
def cox_partial_likelihood_over_risk_sets():
    def loss(out, y):
        risk = out[y[:, 0].argsort(descending=True), 0]
        return (risk.logcumsumexp(0) - risk).mean()

    return setup(mlp(10, 1), diabetes(raw_targets=True), loss)


# Terms that send no gradient


@fault("loss_degenerate")
def overlap_term_computed_on_thresholded_masks():
    def loss(out, y):
        p = (out > 0).float()
        return 1 - (p * y).sum() / (p + y - p * y).sum() + 1e-4 * out.square().mean()

    return setup(segmenter(1), masks(lambda x: (x > 0.5).float()), loss)


@healthy
def pseudo_labels_masked_until_the_model_is_confident():
    def step(model, batch):
        x, y = batch
        confidence, guess = model(x[8:]).detach().softmax(1).max(1)
        extra = F.cross_entropy(model(jitter(x[8:])), guess, reduction="none") * (confidence > 0.95)
        return F.cross_entropy(model(x[:8]), y[:8]) + extra.mean()

    return setup(mlp(), digits(), step=step)
