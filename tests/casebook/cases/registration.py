"""Weights that the model uses and does not own, or owns once and means to have several of."""

import torch
import torch.nn.functional as F
from registry import fault, healthy
from setups import (
    VOCAB,
    Net,
    cnn,
    convnet,
    diabetes,
    digits,
    encoder_layer,
    images,
    keyed,
    mlp,
    reader,
    row_transformer,
    rows,
    setup,
    text,
    token_loss,
    with_targets,
)
from torch import nn
from torch.nn.utils import parametrizations

# Plain containers and tensors


@fault("unregistered_parameters")
def layers_in_a_python_list():
    return setup(
        Net(
            lambda m, x: m.head(F.relu(m.layers[1](F.relu(m.layers[0](x))))),
            layers=[nn.Linear(64, 96), nn.Linear(96, 96)],
            head=nn.Linear(96, 10),
        ),
        digits(),
    )


@healthy
def plain_list_is_only_a_view_of_registered_layers():
    model = Net(
        lambda m, x: m.fc(m.order[1](m.order[0](x).relu()).relu().flatten(1)),
        first=nn.Conv2d(1, 8, 3),
        second=nn.Conv2d(8, 16, 3),
        fc=nn.Linear(256, 10),
    )
    model.order = [model.first, model.second]
    return setup(model, images())


@fault("unregistered_parameters")
def heads_in_a_python_dict():
    model = Net(lambda m, x: m.heads["digit"](m.body(x)), body=cnn()[:-1], heads={"digit": nn.Linear(512, 10)})
    return setup(model, images())


@fault("unregistered_parameters")
def task_heads_in_a_plain_dict():
    def step(model, batch):
        out = model(batch["x"])
        return F.cross_entropy(out["digit"], batch["y"]) + F.cross_entropy(out["parity"], batch["y"] % 2)

    def run(m, x):
        h = m.trunk(x).relu()
        return {name: head(h) for name, head in m.heads.items()}

    heads = {"digit": nn.Linear(32, 10), "parity": nn.Linear(32, 2)}
    return keyed(Net(run, trunk=convnet(32), heads=heads), images(), step)


@fault("unregistered_parameters")
def kernel_branches_kept_in_a_tuple():
    model = Net(
        lambda m, x: m.head(torch.cat([c(x).relu().amax(2) for c in m.convs], 1)),
        convs=tuple(nn.Conv1d(8, 16, k) for k in (2, 3, 4)),
        head=nn.Linear(48, 10),
    )
    return setup(model, rows())


@fault("unregistered_parameters")
def parameter_unsqueezed_into_a_plain_tensor():
    def run(m, x):
        return m.head(m.layer(m.embed(x) + m.places).mean(1))

    model = Net(
        run,
        embed=nn.Linear(8, 32),
        places=nn.Parameter(torch.randn(8, 32)).unsqueeze(0),
        layer=nn.TransformerEncoderLayer(32, 4, 64, batch_first=True),
        head=nn.Linear(32, 10),
    )
    return setup(model, rows())


@healthy
def class_token_and_positions_start_at_zero():
    def run(m, x):
        return m.head(m.encoder(torch.cat([m.token.expand(len(x), 1, 32), m.embed(x)], 1) + m.places)[:, 0])

    layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
    model = Net(
        run,
        token=nn.Parameter(torch.zeros(32)),
        places=nn.Parameter(torch.zeros(9, 32)),
        embed=nn.Linear(8, 32),
        encoder=nn.TransformerEncoder(layer, 2),
        head=nn.Linear(32, 10),
    )
    return setup(model, rows())


@fault("unregistered_parameters")
def temperature_is_a_bare_tensor():
    return setup(Net(lambda m, x: m.net(x) * m.t.exp(), net=mlp(), t=torch.zeros((), requires_grad=True)), digits())


@fault("unregistered_parameters")
def learned_loss_weights_missing_from_the_optimizer():
    def run(m, out, y):
        return F.mse_loss(out, y) * (-m.log_variance).exp() + m.log_variance

    return setup(mlp(10, 1), diabetes(), Net(run, log_variance=nn.Parameter(torch.zeros(()))))


@healthy
def parametrized_weights():
    model = mlp()
    parametrizations.spectral_norm(model[0])
    parametrizations.orthogonal(model[2])
    parametrizations.weight_norm(model[4])
    return setup(model, digits())


@healthy
def spectral_norm_on_the_convolutions():
    model = convnet()
    for conv in model.conv1, model.conv2:
        nn.utils.parametrizations.spectral_norm(conv)
    return setup(model, images())


@healthy
def hypernetwork_writes_the_head():
    model = Net(
        lambda m, x: F.linear(m.net(x), m.hyper(m.codes)),
        net=mlp(64, 32, nn.ReLU()),
        hyper=mlp(8, 32),
        codes=nn.Parameter(torch.randn(10, 8)),
    )
    return setup(model, digits())


# Layers built in the forward pass


@fault("unregistered_parameters")
def layer_built_inside_forward():
    return setup(Net(lambda m, x: nn.Linear(96, 10)(m.body(x)), body=mlp(64, 96, nn.ReLU())), digits())


@healthy
def stateless_modules_built_inside_forward():
    model = convnet(act=lambda x: nn.LeakyReLU(0.2, True)(x))
    return keyed(model, images(), lambda m, b: nn.CrossEntropyLoss()(m(b["x"]), b["y"]))


@fault("unregistered_parameters")
def embedding_constructed_on_every_call():
    return setup(Net(lambda m, x: m.net(nn.Embedding(VOCAB, 32)(x)), net=mlp(32, VOCAB)), text(), token_loss)


@fault("unregistered_parameters")
def embedding_table_made_anew_on_every_call():
    model = Net(lambda m, x: m.tagger(nn.Embedding(VOCAB, 8)(x)), tagger=reader(8, VOCAB))
    return setup(model, with_targets(text(), lambda y: y[:, -1]))


@fault("unregistered_parameters", missed="not_in_optimizer fires, but no optimizer could hold this head")
def head_assigned_anew_on_every_call():
    def run(m, x):
        h = m.body(x)
        m.head = nn.Linear(h.shape[1], 10)
        return m.head(h)

    return setup(Net(run, body=cnn()[:-1]), images())


@healthy
def lazy_layers_not_yet_run():
    layers = nn.LazyConv2d(8, 3), nn.LazyBatchNorm2d(), nn.ReLU(), nn.Flatten(), nn.LazyLinear(10)
    return setup(nn.Sequential(*layers), images())


@healthy
def lazy_head_materialized_before_the_optimizer():
    model = nn.Sequential(nn.Conv2d(1, 8, 3), nn.GELU(), nn.Flatten(), nn.LazyLinear(10))
    data = images()
    model(data[0][:2])
    return setup(model, data)


# One layer in several places


@fault("repeated_layer")
def one_block_repeated_by_list_multiplication():
    blocks = [nn.Sequential(nn.Linear(96, 96), nn.ReLU())] * 3
    return setup(nn.Sequential(nn.Linear(64, 96), nn.ReLU(), *blocks, nn.Linear(96, 10)), digits())


@healthy
def one_relu_and_one_dropout_module_used_throughout():
    relu = nn.ReLU(inplace=True)
    drop = nn.Dropout(0.2)
    layers = nn.Conv2d(1, 8, 3), relu, drop, nn.Conv2d(8, 16, 3), relu, drop, nn.Flatten(), nn.Linear(256, 10)
    return setup(nn.Sequential(*layers), images())


@healthy
def one_cell_applied_to_every_row():
    def run(m, x):
        h = m.start.expand(len(x), -1)
        for row in x.unbind(1):
            h = m.cell(row, h)
        return m.head(h)

    return setup(Net(run, start=nn.Parameter(torch.zeros(48)), cell=nn.GRUCell(8, 48), head=nn.Linear(48, 10)), rows())


@healthy
def ode_field_evaluated_at_every_solver_step():
    def run(m, x):
        h = m.embed(x)
        for _ in range(6):
            h = h + m.field(h + m.field(h) / 12) / 6
        return m.head(h)

    model = Net(run, embed=nn.Linear(64, 32), field=mlp(32, 32, depth=1, act=nn.Tanh), head=nn.Linear(32, 10))
    return setup(model, digits())


@fault("repeated_layer")
def one_encoder_layer_appended_four_times():
    layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
    layers = nn.Sequential(*(layer for _ in range(4)))
    return setup(nn.Sequential(nn.Linear(8, 32), layers, nn.Flatten(), nn.Linear(256, 10)), rows())


@fault("repeated_layer")
def encoder_layers_cloned_without_deepcopy():
    def run(m, x):
        for layer in m.layers:
            x = layer(x)
        return x

    layer = encoder_layer()
    return setup(row_transformer(Net(run, layers=nn.ModuleList([layer for _ in range(3)]))), rows())


@healthy
def universal_transformer_applies_one_layer_three_times():
    return setup(row_transformer(Net(lambda m, x: m.layer(m.layer(m.layer(x))), layer=encoder_layer())), rows())


@healthy
def one_encoder_serves_both_sides_of_a_pair():
    def pair(x, y):
        other = torch.randperm(len(x))
        return torch.stack([x, x[other]], 1), (y > y[other]).float()[:, None]

    x, y, vx, vy = images()
    model = Net(lambda m, x: m.encoder(x[:, 0]) - m.encoder(x[:, 1]), encoder=convnet(1))
    model.encoder.fc = nn.Linear(256, 1, bias=False)
    return setup(model, (*pair(x, y), *pair(vx, vy)), nn.BCEWithLogitsLoss())
