"""What the loss is given, against what it expects: logits, probabilities or their logarithms."""

import torch
import torch.nn.functional as F
from registry import fault, healthy
from setups import (
    VOCAB,
    Net,
    cancer,
    char_rnn,
    classify,
    cnn,
    convnet,
    digits,
    fitted_convnet,
    images,
    keyed,
    masks,
    mlp,
    reader,
    segmenter,
    setup,
    text,
    trained_mlp,
    wine,
    with_targets,
)
from torch import nn

# Softmax


@fault("softmax_before_loss")
def softmax_before_cross_entropy():
    return setup(mlp(64, 10, nn.Softmax(1)), digits())


@healthy
def log_softmax_into_cross_entropy():
    return setup(mlp(64, 10, nn.LogSoftmax(1)), digits())


@healthy
def probabilities_returned_beside_the_logits():
    def run(m, x):
        logits = m.body(x)
        return logits, logits.softmax(1), logits.tanh()

    model = Net(run, body=mlp())
    return setup(model, digits(), lambda out, y: F.cross_entropy(out[0], y))


@healthy
def probabilities_returned_only_in_eval():
    model = Net(lambda m, x: m.net(x) if m.training else m.net(x).softmax(1), net=mlp())
    return setup(model, digits(), val_data=None)


@fault("softmax_before_loss")
def exp_over_sum_before_cross_entropy():
    def run(m, x):
        weights = m.net(x).exp()
        return weights / weights.sum(1, keepdim=True)

    model = Net(run, net=cnn())
    return setup(model, images(), F.cross_entropy)


@fault("softmax_before_loss")
def char_gru_normalizes_its_scores_by_hand():
    model = char_rnn(finish=lambda s: s.exp() / s.exp().sum(-1, keepdim=True))
    return keyed(model, text(), lambda m, b: F.cross_entropy(m(b["x"]).transpose(1, 2), b["y"]))


@fault("softmax_before_loss")
def softmax_before_a_hand_written_cross_entropy():
    model = Net(lambda m, x: m.net(x).softmax(-1), net=mlp())
    return setup(model, digits(), lambda out, y: (out.logsumexp(1) - out.gather(1, y[:, None])[:, 0]).mean())


@healthy
def cross_entropy_spelled_with_logsumexp():
    return setup(mlp(), digits(), lambda out, y: (out.logsumexp(1) - out[torch.arange(len(y)), y]).mean())


@healthy
def cross_entropy_written_with_logsumexp():
    return setup(char_rnn(), text(), lambda out, y: (out.logsumexp(-1) - out.gather(-1, y[..., None])[..., 0]).mean())


@fault("softmax_before_loss")
def softmax_on_the_second_of_two_heads():
    def loss(out, y):
        return F.cross_entropy(out[0], y) + 0.5 * F.cross_entropy(out[1], y % 3)

    def run(m, x):
        h = m.body(x)
        return m.fine(h), F.softmax(m.coarse(h), 1)

    model = Net(
        run,
        body=mlp(64, 96, nn.ReLU(), depth=1),
        fine=nn.Linear(96, 10),
        coarse=nn.Linear(96, 3),
    )
    return setup(model, digits(), loss)


@fault("softmax_before_loss")
def ensemble_averages_probabilities_into_cross_entropy():
    return setup(Net(lambda m, x: (m.a(x).softmax(1) + m.b(x).softmax(1)) / 2, a=mlp(13, 3), b=mlp(13, 3)), wine())


@healthy
def mixture_of_softmaxes_into_nll():
    def run(m, x):
        return (m.gate(x).softmax(1)[..., None] * m.experts(x).view(-1, 3, 10).softmax(2)).sum(1).log()

    return setup(Net(run, gate=nn.Linear(64, 3), experts=mlp(64, 30)), digits(), F.nll_loss)


@fault("softmax_before_loss")
def softmax2d_before_a_pixel_cross_entropy():
    return setup(segmenter(3).append(nn.Softmax2d()), masks(lambda x: (x[:, 0] * 2.99).long()))


@healthy
def brier_score_on_softmax_outputs():
    return setup(mlp(64, 10, nn.Softmax(1)), with_targets(digits(), lambda y: F.one_hot(y).float()), nn.MSELoss())


@fault("softmax_on_many_labels")
def softmax_on_a_multi_label_task():
    x, y, vx, vy = digits()
    y, vy = (torch.stack([t % 2 == 0, t > 3, t < 7, t % 3 == 0], 1).float() for t in (y, vy))
    return setup(mlp(64, 4, nn.Softmax(1)), (x, y, vx, vy), nn.BCELoss())


@healthy
def several_labels_per_example():
    x, y, vx, vy = digits()
    y, vy = (torch.stack([t % 2 == 0, t > 3, t < 7, t % 3 == 0], 1).float() for t in (y, vy))
    return setup(mlp(64, 4), (x, y, vx, vy), nn.BCEWithLogitsLoss(pos_weight=(1 - y.mean(0)) / y.mean(0)))


# Sigmoid


@fault("sigmoid_before_loss")
def sigmoid_before_bce_with_logits():
    return setup(mlp(30, 1, nn.Sigmoid()), cancer(), nn.BCEWithLogitsLoss())


@healthy
def sigmoid_into_bce():
    return setup(mlp(30, 1, nn.Sigmoid()), cancer(), nn.BCELoss())


@fault("sigmoid_before_loss")
def sigmoid_in_the_model_and_again_in_the_loss():
    return setup(mlp(30, 1, nn.Sigmoid()), cancer(), lambda out, y: F.binary_cross_entropy(out.sigmoid(), y))


@fault("sigmoid_before_loss")
def sigmoid_before_cross_entropy():
    return setup(Net(lambda m, x: m.net(x).sigmoid(), net=cnn()), images())


@fault("sigmoid_before_loss")
def hand_written_sigmoid_before_a_mask_loss():
    model = Net(lambda m, x: 1 / (1 + torch.exp(-m.net(x))), net=segmenter(1))
    return setup(model, masks(lambda x: (x > 0.5).float()), F.binary_cross_entropy_with_logits)


@fault("sigmoid_before_loss")
def mask_probabilities_reused_for_the_logit_loss():
    def step(model, batch):
        return F.binary_cross_entropy_with_logits(model(batch["x"]).sigmoid(), batch["y"])

    return keyed(segmenter(1), masks(lambda x: (x > 0.5).float()), step)


@healthy
def dice_on_probabilities_plus_bce_on_scores():
    def loss(out, y):
        dice = 2 * (out.sigmoid() * y).sum() / (out.sigmoid().sum() + y.sum())
        return 1 - dice + F.binary_cross_entropy_with_logits(out, y)

    return setup(segmenter(1), masks(lambda x: (x > 0.5).float()), loss)


@healthy
def dice_on_probabilities_plus_bce_on_logits():
    def loss(out, y):
        p = out.sigmoid()
        return F.binary_cross_entropy_with_logits(out, y) + 1 - (2 * (p * y).sum() + 1) / (p.sum() + y.sum() + 1)

    return setup(segmenter(1), masks(lambda x: (x > 0.5).float()), loss)


# Log-probabilities


@fault("not_log_probabilities")
def nll_given_probabilities():
    return setup(mlp(64, 10, nn.Softmax(1)), digits(), nn.NLLLoss())


@fault("not_log_probabilities")
def nll_given_raw_scores():
    return setup(mlp(), digits(), nn.NLLLoss())


@healthy
def log_softmax_into_nll():
    return setup(mlp(64, 10, nn.LogSoftmax(1)), digits(), nn.NLLLoss())


@fault("not_log_probabilities")
def convnet_step_takes_nll_of_a_softmax():
    return keyed(convnet(), images(), lambda m, b: F.nll_loss(F.softmax(m(b["x"]), dim=1), b["y"]))


@fault("not_log_probabilities")
def char_lstm_lost_its_log_softmax():
    return setup(char_rnn(cell=nn.LSTM), text(), lambda out, y: F.nll_loss(out.reshape(-1, VOCAB), y.reshape(-1)))


@fault("not_log_probabilities")
def log_softmax_over_the_batch():
    return setup(mlp(64, 10, nn.LogSoftmax(0)), digits(), nn.NLLLoss())


@fault("not_log_probabilities")
def log_softmax_over_image_columns():
    model = Net(lambda m, x: F.log_softmax(m.net(x), -1), net=segmenter(3))
    return setup(model, masks(lambda x: (x[:, 0] * 2.99).long()), F.nll_loss)


@fault("not_log_probabilities")
def kl_given_probabilities():
    x, _, vx, _ = digits()
    teacher = trained_mlp().requires_grad_(False)
    y = teacher(x).softmax(1)
    vy = teacher(vx).softmax(1)
    return setup(mlp(64, 10, nn.Softmax(1)), (x, y, vx, vy), nn.KLDivLoss(reduction="batchmean"))


@healthy
def distillation_with_a_temperature():
    def step(model, batch):
        with torch.no_grad():
            soft = (model.teacher(batch[0]) / 4).softmax(1)
        out = model(batch[0])
        return 16 * F.kl_div((out / 4).log_softmax(1), soft, reduction="batchmean") + F.cross_entropy(out, batch[1])

    model = Net(lambda m, x: m.student(x), student=mlp(depth=1), teacher=trained_mlp().requires_grad_(False))
    return setup(model, digits(), step=step, pretrained=["teacher"])


@fault("not_log_probabilities")
def distillation_softens_both_sides_with_softmax():
    teacher = fitted_convnet().requires_grad_(False)

    def step(model, batch):
        soft = F.softmax(teacher(batch["x"]) / 2, 1)
        return 4 * F.kl_div(F.softmax(model(batch["x"][:, 0]) / 2, 1), soft, reduction="batchmean")

    return keyed(reader(), images(), step)


@healthy
def distillation_with_log_probabilities_on_both_sides():
    teacher = fitted_convnet().requires_grad_(False)

    def step(model, batch):
        student = F.log_softmax(model(batch["x"][:, 0]) / 2, 1)
        soft = F.log_softmax(teacher(batch["x"]) / 2, 1)
        return 4 * F.kl_div(student, soft, reduction="batchmean", log_target=True)

    return keyed(reader(), images(), step, lr=5e-3)


# One class


@fault("loss_over_one_class")
def cross_entropy_over_one_logit():
    return setup(mlp(30, 1), cancer())


@fault("loss_over_one_class")
def one_channel_masks_into_cross_entropy():
    return keyed(segmenter(1), masks(lambda x: (x > 0.5).float()), classify)
