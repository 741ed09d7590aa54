"""Whether the step runs at all, and gives one finite loss with finite gradients."""

import torch
import torch.nn.functional as F
from registry import fault, healthy
from setups import (
    Net,
    between,
    classify,
    convnet,
    digits,
    fitted_convnet,
    holdout,
    images,
    keyed,
    mlp,
    reader,
    setup,
    sgd,
    waves,
)
from torch import nn

# The step runs


@fault("label_out_of_range")
def one_late_label_beyond_the_head():
    data = digits()
    data[3][-1] = 10
    return setup(mlp(), data)


@fault("step_raises")
def inputs_in_double_precision():
    x, y, vx, vy = digits()
    return setup(mlp(), (x.double(), y, vx.double(), vy))


@healthy
def double_precision_forecaster_with_adagrad():
    w = waves().double()
    model = reader(1, 4, nn.LSTM).double()
    optimizer = torch.optim.Adagrad(model.parameters(), 0.05)
    return setup(model, holdout(w[:, :-4], w[:, -4:, 0]), nn.HuberLoss(), optimizer=optimizer)


@fault("loss_not_scalar")
def loss_left_unreduced():
    return setup(mlp(), digits(), nn.CrossEntropyLoss(reduction="none"))


@healthy
def summed_loss():
    return setup(mlp(), digits(), nn.CrossEntropyLoss(reduction="sum"))


@fault("loss_detached")
def loss_on_the_predicted_class():
    return setup(mlp(), digits(), lambda out, y: F.mse_loss(out.argmax(1).float(), y.float()))


@fault("loss_detached")
def freezing_loop_runs_after_the_new_head_is_attached():
    model = fitted_convnet()
    model.fc = nn.Linear(256, 10)
    optimizer = sgd(model)
    for p in model.parameters():
        p.requires_grad = False
    model.fc.requires_grad = True  # sets an attribute of the module, and unfreezes nothing

    def step(model, batch):
        return classify(model, batch).requires_grad_()

    return keyed(model, images(), step, optimizer=optimizer, pretrained=["conv1", "conv2"])


# Values that are not finite


@fault("parameters_not_finite")
def bias_of_minus_infinity():
    model = mlp()
    model[-1].bias.data[3] = -torch.inf
    return setup(model, digits())


@fault("loss_not_finite")
def log_of_raw_scores():
    return setup(mlp(), digits(), lambda out, y: -out.log().gather(1, y[:, None]).mean())


@healthy
def log_of_a_softmax_into_nll():
    return keyed(convnet(), images(), lambda m, b: F.nll_loss(m(b["x"]).softmax(1).clamp_min(1e-9).log(), b["y"]))


# Gradients that are not finite


@fault("gradient_not_finite")
def square_root_of_a_zero_distance():
    def loss(out, y):
        return F.cross_entropy(out, y) + 0.01 * (out[:, None] - out[None]).square().sum(-1).sqrt().mean()

    return setup(mlp(), digits(), loss)


@healthy
def triplets_mined_from_safe_pairwise_distances():
    def loss(out, y):
        distance = ((out[:, None] - out[None]).square().sum(-1) + 1e-8).sqrt()
        same = y[:, None] == y
        valid = (same & ~torch.eye(len(y), dtype=torch.bool))[:, :, None] & ~same[:, None]
        return F.relu(distance[:, :, None] - distance[:, None] + 0.5)[valid].mean()

    return setup(convnet(16), images(), loss)


@fault("gradient_not_finite")
def where_hides_a_root_of_negative_values():
    return setup(between(lambda m, h: torch.where(h > 0, h.sqrt(), 0.0)), digits())


@fault("gradient_not_finite")
def where_hides_the_root_of_a_negative_only_going_forward():
    return keyed(convnet(act=lambda x: torch.where(x > 0, (x + 0.1).sqrt(), 0.0)), images(), classify)


@fault("gradient_not_finite")
def root_penalty_on_features_zeroed_by_dropout():
    def step(model, batch):
        h = F.dropout(model.body(batch[0]), 0.2, model.training)
        return F.cross_entropy(model.head(h), batch[1]) + 0.01 * h.abs().sqrt().mean()

    return setup(Net(None, body=mlp(64, 96, nn.Tanh()), head=nn.Linear(96, 10)), digits(), step=step)


@fault("gradient_not_finite")
def arc_cosine_clamped_to_exactly_one():
    def loss(out, y):
        return F.cross_entropy(out, y) + 0.1 * (out / out.abs().amax(1, keepdim=True)).clamp(-1, 1).acos().mean()

    return setup(mlp(), digits(), loss)
