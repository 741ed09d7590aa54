"""Plain faults, which cover the checks that the subtler cases do not reach."""

import torch
import torch.nn.functional as F
from setups import Net, digits, fault, healthy, mlp, setup
from torch import nn
from torch.utils.data import DataLoader


@fault(r"out of range")
def one_late_label_beyond_the_head():
    data = digits()
    data[3][-1] = 10
    return setup(mlp(), data)


@fault(r"dtype")
def inputs_in_double_precision():
    x, y, vx, vy = digits()
    return setup(mlp(), (x.double(), y, vx.double(), vy))


@fault(r"scalar")
def loss_left_unreduced():
    return setup(mlp(), digits(), nn.CrossEntropyLoss(reduction="none"))


@fault(r"cut off")
def loss_on_the_predicted_class():
    return setup(mlp(), digits(), lambda out, y: F.mse_loss(out.argmax(1).float(), y.float()))


@fault(r"parameter.*not finite")
def bias_of_minus_infinity():
    model = mlp()
    model[-1].bias.data[3] = -torch.inf
    return setup(model, digits())


@fault(r"not finite.*log")
def log_of_raw_scores():
    return setup(mlp(), digits(), lambda out, y: -out.log().gather(1, y[:, None]).mean())


@fault(r"unbounded")
def true_class_score_maximized_with_no_softmax():
    return setup(mlp(), digits(), lambda out, y: -out.gather(1, y[:, None]).mean())


@fault(r"never uses")
def layer_never_called():
    return setup(Net(lambda m, x: m.net(x), net=mlp(), extra=nn.Linear(10, 10)), digits())


@fault(r"no batches")
def empty_validation_loader():
    return setup(mlp(), digits(), val_data=[])


@fault(r"overfit")
def only_a_gain_is_trainable():
    model = Net(lambda m, x: m.net(x) * m.gain, net=mlp().requires_grad_(False), gain=nn.Parameter(torch.ones(())))
    return setup(model, digits())


@fault(r"frozen")
def head_frozen_in_place_of_the_body():
    model = mlp()
    model[-1].requires_grad_(False)
    return setup(model, digits())


@fault(r"outputs.*classes")
def head_left_at_a_hundred_classes():
    return setup(mlp(64, 100), digits())


@healthy
def head_with_two_spare_classes():
    return setup(mlp(64, 12), digits())


@fault(r"discard")
def second_activation_is_not_assigned():
    def run(m, x):
        hidden = m.second(F.relu(m.first(x)))
        F.relu(hidden)
        return m.head(hidden)

    return setup(Net(run, first=nn.Linear(64, 32), second=nn.Linear(32, 32), head=nn.Linear(32, 10)), digits())


@healthy
def probabilities_returned_beside_the_logits():
    model = Net(lambda m, x: (logits := m.body(x), logits.softmax(1), logits.tanh()), body=mlp())
    return setup(model, digits(), lambda out, y: F.cross_entropy(out[0], y))


def pooled_rows(pool):
    """Digits as sequences of 4 to 8 rows, padded with zeros."""
    x, y, *_ = digits()
    mask = torch.arange(8) < torch.randint(4, 9, (len(x), 1))
    examples = [{"x": a, "mask": m, "y": b} for a, m, b in zip(x.view(-1, 8, 8) * mask[..., None], mask, y)]
    model = Net(lambda m, rows: m.body(rows), body=mlp(8, 10))

    def step(model, batch):
        return F.cross_entropy(pool(model(batch["x"]), batch), batch["y"])

    return setup(model, digits(), step=step, train_data=DataLoader(examples, 64, shuffle=True), val_data=None)


@fault(r"mask")
def padded_rows_are_pooled_with_the_rest():
    return pooled_rows(lambda scores, _: scores.mean(1))


@healthy
def padded_rows_are_masked_out_of_the_pool():
    return pooled_rows(lambda scores, b: (scores * b["mask"][..., None]).sum(1) / b["mask"].sum(1, keepdim=True))


@healthy
def examples_come_one_at_a_time_with_no_batch_axis():
    x, y, *_ = digits()
    return setup(mlp(), digits(), train_data=list(zip(x[:400], y[:400])), val_data=None)


@fault(r"no gradient")
def lazy_layer_that_never_runs():
    return setup(Net(lambda m, x: m.body(x), body=mlp(), spare=nn.ModuleList([nn.LazyLinear(10)])), digits())
