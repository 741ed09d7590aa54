"""Weights that start at zero or all alike, by mistake and by design."""

import torch
import torch.nn.functional as F
from registry import fault, healthy
from setups import (
    Net,
    cancer,
    cnn,
    digits,
    encoder_layer,
    factorizer,
    images,
    lora,
    mlp,
    ratings,
    reinit,
    resnet,
    row_transformer,
    rows,
    setup,
    sgd,
)
from torch import nn

# Zeros


@fault("symmetric_units")
def every_parameter_zero():
    return setup(reinit(mlp(), nn.init.zeros_), digits())


@healthy
def logistic_regression_from_zero():
    model = nn.Linear(30, 1)
    nn.init.zeros_(model.weight)
    return setup(model, cancer(), nn.BCEWithLogitsLoss(), lr=1e-2)


@healthy
def logistic_regression_from_all_zeros():
    model = reinit(nn.Linear(30, 1), nn.init.zeros_)
    return setup(model, cancer(), nn.BCEWithLogitsLoss(), optimizer=sgd(model))


@fault("symmetric_units")
def hand_written_rnn_made_of_torch_zeros():
    def run(m, x):
        h = x.new_zeros(len(x), 32)
        for row in x.unbind(1):
            h = torch.tanh(row @ m.w_in + h @ m.w_state)
        return h @ m.w_out + m.bias

    shapes = dict(w_in=(8, 32), w_state=(32, 32), w_out=(32, 10), bias=(10,))
    return setup(Net(run, **{name: nn.Parameter(torch.zeros(shape)) for name, shape in shapes.items()}), rows())


@fault("symmetric_units")
def both_adapter_factors_zero():
    return setup(lora(a_std=0.0), digits())


@healthy
def adapter_with_one_zero_factor():
    return setup(lora(a_std=0.1), digits())


@fault("symmetric_units")
def residual_gate_and_its_branch_both_start_at_zero():
    block = Net(lambda m, x: x + m.gate.tanh() * m.ffn(x), gate=nn.Parameter(torch.zeros(1)), ffn=mlp(32, 32, depth=1))
    reinit(block.ffn[-1], nn.init.zeros_)
    return setup(row_transformer(nn.Sequential(encoder_layer(), block)), rows())


@healthy
def zero_gate_on_a_random_residual_branch():
    block = Net(lambda m, x: x + m.gate.tanh() * m.ffn(x), gate=nn.Parameter(torch.zeros(1)), ffn=mlp(32, 32, depth=1))
    return setup(row_transformer(nn.Sequential(encoder_layer(), block)), rows())


@healthy
def gates_and_modulation_start_at_zero():
    def run(m, x):
        h = m.embed(x)
        shift, scale, gate = m.modulate(F.silu(h)).chunk(3, 1)
        return m.head(h + gate * m.branch(F.layer_norm(h, (32,)) * (1 + scale) + shift))

    model = Net(
        run,
        embed=nn.Linear(64, 32),
        modulate=reinit(nn.Linear(32, 96), nn.init.zeros_),
        branch=mlp(32, 32),
        head=reinit(nn.Linear(32, 10), nn.init.zeros_),
    )
    return setup(model, digits())


@fault("zero_gradient")
def every_norm_scale_zeroed_in_a_plain_network():
    model = cnn()
    for norm in model[1], model[4]:
        nn.init.zeros_(norm.weight)
    return setup(model, images())


@healthy
def residual_branches_start_at_zero():
    model = resnet(4)
    for block in model[0][1:]:
        nn.init.zeros_(block.branch[-1].weight)
    return setup(model, images())


@healthy
def spatial_transformer_starts_as_the_identity():
    def run(m, x):
        grid = F.affine_grid(m.locate(x.flatten(1)).view(-1, 2, 3), x.shape, align_corners=False)
        return m.net(F.grid_sample(x, grid, align_corners=False))

    locate = mlp(64, 6, depth=1)
    nn.init.zeros_(locate[-1].weight)
    locate[-1].bias.data = torch.eye(2, 3).flatten()
    return setup(Net(run, locate=locate, net=cnn()), images())


# One value


@fault("symmetric_units")
def every_weight_the_same():
    return setup(reinit(mlp(), lambda w: nn.init.constant_(w, 0.01)), digits())


@fault("symmetric_units")
def raw_parameters_filled_with_one_value():
    model = Net(
        lambda m, x: torch.tanh(x @ m.w1) @ m.w2,
        w1=nn.Parameter(torch.full((64, 48), 0.02)),
        w2=nn.Parameter(torch.full((48, 10), 0.02)),
    )
    return setup(model, digits())


@fault("symmetric_units")
def all_latent_factors_filled_with_one_value():
    model = factorizer()
    for p in model.parameters():
        p.data.fill_(0.1)
    return setup(model, ratings(), F.mse_loss, lr=1e-2)


@fault("symmetric_units")
def one_filter_copied_to_every_channel():
    model = cnn(lambda c: nn.Identity())
    for layer in model[0], model[3]:
        layer.weight.data = layer.weight.data[:1, :1].expand_as(layer.weight).clone()
        nn.init.zeros_(layer.bias)
    nn.init.zeros_(model[-1].weight)
    return setup(model, images())
