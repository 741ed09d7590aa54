"""Parameters that get no gradient: they never run, the graph is cut, or the slope is zero."""

import copy

import torch
import torch.nn.functional as F
from registry import fault, healthy
from setups import (
    CONTEXT,
    VOCAB,
    Net,
    between,
    characters,
    classify,
    convnet,
    digits,
    encoder_layer,
    from_columns,
    headed,
    images,
    ink,
    keyed,
    language_model,
    mlp,
    row_transformer,
    rows,
    setup,
    text,
    token_loss,
    two_heads,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

# Layers that never run


@fault("no_gradient")
def layer_never_called():
    return setup(Net(lambda m, x: m.net(x), net=mlp(), extra=nn.Linear(10, 10)), digits())


@healthy
def averaged_copy_kept_inside_the_model():
    net = mlp()
    return setup(Net(lambda m, x: m.net(x), net=net, average=copy.deepcopy(net).requires_grad_(False)), digits())


@fault("no_gradient")
def lazy_layer_that_never_runs():
    return setup(Net(lambda m, x: m.body(x), body=mlp(), spare=nn.ModuleList([nn.LazyLinear(10)])), digits())


@fault("no_gradient")
def second_layer_skipped_by_a_typo():
    def run(m, x):
        h = F.relu(m.first(x))
        F.relu(m.second(h))
        return m.head(h)

    return setup(Net(run, first=nn.Linear(64, 96), second=nn.Linear(96, 96), head=nn.Linear(96, 10)), digits())


@healthy
def auxiliary_head_runs_only_in_training():
    def run(m, x):
        h = m.body(x)
        return (m.head(h), m.aux(h)) if m.training else (m.head(h),)

    model = Net(run, body=mlp(64, 96, nn.ReLU()), head=nn.Linear(96, 10), aux=nn.Linear(96, 10))
    return setup(model, digits(), lambda out, y: sum(w * F.cross_entropy(o, y) for w, o in zip((1, 0.4), out)))


@fault("no_gradient")
def closures_all_capture_the_last_layer():
    def run(m, x):
        steps = []
        for layer in m.layers:
            steps.append(lambda h: layer(h).relu())  # noqa: B023
        for apply in steps:
            x = apply(x)
        return m.head(x)

    return setup(Net(run, layers=nn.ModuleList(nn.Linear(64, 64) for _ in range(3)), head=nn.Linear(64, 10)), digits())


@healthy
def stochastic_depth_skips_whole_blocks():
    def run(m, x):
        x = m.stem(x)
        for block in m.blocks:
            if not m.training or torch.rand(()) < 0.5:
                x = x + block(x) * (2 if m.training else 1)
        return m.head(x)

    blocks = nn.ModuleList(mlp(32, 32, depth=1) for _ in range(6))
    return setup(Net(run, stem=nn.Linear(64, 32), blocks=blocks, head=nn.Linear(32, 10)), digits())


@healthy
def stochastic_depth_skips_blocks_while_training():
    def run(m, x):
        if not m.training:
            return x + m.ffn(x)
        return x if torch.rand(()) < 0.2 else x + m.ffn(x) / 0.8

    body = nn.Sequential(encoder_layer(), *(Net(run, ffn=mlp(32, 32, depth=1)) for _ in range(3)))
    return setup(row_transformer(body), rows())


@healthy
def each_batch_trains_the_head_of_its_own_task():
    data = digits()
    x, y, *_ = data
    batches = [(a, b // 5 if i % 2 else b % 2, i % 2) for i, (a, b) in enumerate(zip(x.split(64), y.split(64)))]
    model = Net(
        lambda m, x, task: m.heads[task](m.body(x)),
        body=mlp(64, 96, nn.ReLU()),
        heads=nn.ModuleList(nn.Linear(96, 2) for _ in range(2)),
    )
    return setup(model, data, train_data=batches, val_data=None, step=lambda m, b: F.cross_entropy(m(b[0], b[2]), b[1]))


# A cut graph


@fault("no_gradient")
def encoder_under_no_grad():
    def run(m, x):
        with torch.no_grad():
            x = m.encoder(x)
        return m.head(x)

    return setup(Net(run, encoder=mlp(64, 96, nn.ReLU()), head=nn.Linear(96, 10)), digits())


@healthy
def probe_trained_on_detached_features():
    def step(model, batch):
        h = model.encoder(batch[0])
        return F.mse_loss(model.decoder(h), batch[0]) + F.cross_entropy(model.probe(h.detach()), batch[1])

    return setup(Net(None, encoder=mlp(64, 16), decoder=mlp(16, 64), probe=nn.Linear(16, 10)), digits(), step=step)


@fault("no_gradient")
def features_pass_through_numpy():
    return setup(between(lambda m, h: torch.from_numpy(h.detach().numpy().clip(0, 6))), digits())


@fault("no_gradient")
def recurrent_states_collected_through_dot_data():
    return setup(
        language_model(lambda m, h: m.rnn(h)[0].data, rnn=nn.LSTM(32, 32, batch_first=True)), text(), token_loss
    )


@fault("no_gradient")
def recurrent_states_rewrapped_in_a_new_tensor():
    def run(m, x):
        return m.fc(torch.tensor([states[-1].tolist() for states in m.rnn(x)[0]]))

    return keyed(Net(run, rnn=nn.LSTM(8, 32, batch_first=True), fc=nn.Linear(32, 10)), rows(), classify)


@healthy
def state_carried_between_consecutive_batches():
    def run(m, x):
        h, state = m.rnn(m.embed(x), m.state)
        m.state = state.detach()
        return m.head(h)

    ids = characters()[: 16 * 641].view(16, -1)
    model = Net(run, embed=nn.Embedding(VOCAB, 32), rnn=nn.GRU(32, 32, batch_first=True), head=nn.Linear(32, VOCAB))
    model.register_buffer("state", torch.zeros(1, 16, 32), persistent=False)
    batches = list(zip(ids[:, :-1].split(CONTEXT, 1), ids[:, 1:].split(CONTEXT, 1)))
    return setup(model, text(), token_loss, train_data=batches, val_data=None)


@fault("no_gradient")
def latent_drawn_with_sample_instead_of_rsample():
    def run(m, x):
        mean, spread = m.encode(x).chunk(2, 1)
        return m.decode(torch.distributions.Normal(mean, F.softplus(spread)).sample())

    x, _, vx, _ = digits()
    return setup(Net(run, encode=mlp(64, 16, depth=1), decode=mlp(8, 64, depth=1)), (x, x, vx, vx), F.mse_loss)


@fault("no_gradient")
def second_loss_added_as_a_python_number():
    def step(model, batch):
        digit, amount = model(batch["pixels"])
        return F.cross_entropy(digit, batch["digit"]) + F.mse_loss(amount[:, 0], batch["ink"]).item()

    x, y, vx, vy = digits()
    return from_columns(two_heads(), {"pixels": (x, vx), "digit": (y, vy), "ink": (ink(x), ink(vx))}, step)


@fault("no_gradient")
def reconstruction_loss_added_as_a_python_number():
    def step(model, batch):
        h = model(batch["x"]).relu()
        rebuilt = F.mse_loss(model.decoder(h), batch["x"].flatten(1))
        return F.cross_entropy(model.classifier(h), batch["y"]) + rebuilt.item()

    model = Net(lambda m, x: m.trunk(x), trunk=convnet(32), classifier=nn.Linear(32, 10), decoder=nn.Linear(32, 64))
    return keyed(model, images(), step)


@fault("no_gradient")
def losses_combined_through_a_new_tensor():
    def loss(out, y):
        parts = [F.cross_entropy(out, y).item(), F.multi_margin_loss(out, y).item()]
        return torch.tensor(parts, requires_grad=True).sum()

    return setup(mlp(), digits(), loss)


@fault("no_gradient")
def reentrant_checkpoint_on_inputs_that_need_no_gradient():
    return setup(headed(lambda m, x: m.head(checkpoint(m.body, x, use_reentrant=True))), digits())


@healthy
def reentrant_gradient_checkpointing():
    def run(m, x):
        return m.head(checkpoint(m.block, m.stem(x).relu(), use_reentrant=True))

    block = mlp(96, 96, nn.ReLU(), nn.Dropout(0.1), depth=1)
    return setup(Net(run, stem=nn.Linear(64, 96), block=block, head=nn.Linear(96, 10)), digits())


@healthy
def checkpointed_encoder_recomputes_its_activations():
    body = Net(lambda m, x: checkpoint(m.layer, x, use_reentrant=False), layer=encoder_layer())
    return keyed(row_transformer(body), rows(), classify)


# Steps with no slope


@fault("no_gradient")
def router_chooses_by_argmax_alone():
    def run(m, x):
        return torch.stack([e(x) for e in m.experts], 1)[torch.arange(len(x)), m.router(x).argmax(1)]

    return setup(Net(run, router=nn.Linear(64, 2), experts=nn.ModuleList([mlp(), mlp()])), digits())


@healthy
def sparse_experts_with_a_balance_loss():
    def run(m, x):
        shares = m.router(x).softmax(1)
        weight, choice = shares.max(1)
        out = torch.zeros(len(x), 96)
        for i, expert in enumerate(m.experts):
            chosen = choice == i
            if chosen.any():
                out[chosen] = weight[chosen, None] * expert(x[chosen])
        return m.head(F.relu(m.shared(x) + out)), 16 * (shares.mean(0) * choice.bincount(minlength=16) / len(x)).sum()

    model = Net(
        run,
        router=nn.Linear(64, 16),
        experts=nn.ModuleList(nn.Linear(64, 96) for _ in range(16)),
        shared=nn.Linear(64, 96),
        head=nn.Linear(96, 10),
    )
    return setup(model, digits(), lambda out, y: F.cross_entropy(out[0], y) + 0.01 * out[1])


@fault("zero_gradient")
def rounding_without_a_straight_through_gradient():
    return setup(between(lambda m, h: torch.round(8 * h) / 4), digits())


@healthy
def binary_activations_with_a_straight_through_gradient():
    def run(m, x):
        h = m.norm(m.first(x)).clamp(-1, 1)
        return m.head(h + (h.sign() - h).detach())

    return setup(Net(run, first=nn.Linear(64, 96), norm=nn.BatchNorm1d(96), head=nn.Linear(96, 10)), digits())


@fault("zero_gradient")
def codes_rounded_without_a_straight_through_path():
    model = Net(
        lambda m, x: m.decode((4 * m.encode(x)).round() / 4),
        encode=nn.Conv2d(1, 8, 4, 2, 1),
        decode=nn.ConvTranspose2d(8, 1, 4, 2, 1),
    )
    return keyed(model, images(), lambda m, b: F.mse_loss(m(b["x"]), b["x"]))


@healthy
def codes_rounded_with_a_straight_through_path():
    def run(m, x):
        z = m.encode(x)
        return m.decode(z + ((4 * z).round() / 4 - z).detach())

    model = Net(run, encode=nn.Conv2d(1, 8, 4, 2, 1), decode=nn.ConvTranspose2d(8, 1, 4, 2, 1))
    return keyed(model, images(), lambda m, b: F.mse_loss(m(b["x"]), b["x"]))
