"""Healthy set-ups from many fields, each of which breaks an assumption that a naive check makes."""

import copy
import math

import torch
import torch.nn.functional as F
from setups import (
    VOCAB, Net, Setup, cancer, cnn, diabetes, digits, gpt, healthy, images, jitter, masks, mlp,
    padded_text, rare_eights, rows, segmenter, setup, split, text, token_loss, trained_mlp,
)  # fmt: skip
from torch import nn
from torch.nn.utils import parametrizations
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.optim import lr_scheduler
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, WeightedRandomSampler


def stepped(model, train_data, step, val_data=None, lr=1e-3):
    return Setup(model, train_data, val_data, torch.optim.AdamW(model.parameters(), lr), step=step)


def unlabelled(model, step, scale=None):
    x, _, vx, _ = digits(scale)
    return stepped(model, DataLoader(x, 64, shuffle=True), step, DataLoader(vx, 64))


def optimized(kind, *args, **kwargs):
    model = mlp()
    return setup(model, digits(), optimizer=kind(model.parameters(), *args, **kwargs))


class Endless(IterableDataset):
    def __init__(self, draw):
        self.draw = draw

    def __iter__(self):
        while True:
            yield self.draw()


# Generative models


@healthy
def diffusion_predicts_fresh_noise():
    def step(model, x):
        t, noise = torch.rand(len(x), 1), torch.randn_like(x)
        return F.mse_loss(model((t * math.pi / 2).cos() * x + (t * math.pi / 2).sin() * noise, t), noise)

    model = Net(lambda m, x, t: m.out(F.silu(m.embed(x) + m.time(t))), embed=nn.Linear(64, 96),
                time=mlp(1, 96, depth=1, act=nn.SiLU), out=mlp(96, 64, depth=1, act=nn.SiLU))  # fmt: skip
    nn.init.zeros_(model.out[-1].weight)
    return unlabelled(model, step)


@healthy
def variational_autoencoder():
    def run(m, x):
        mean, log_var = m.encode(x).chunk(2, 1)
        return m.decode(mean + (log_var / 2).exp() * torch.randn_like(mean)), mean, log_var

    def step(model, x):
        out, mean, log_var = model(x)
        divergence = -0.5 * (1 + log_var - mean**2 - log_var.exp()).sum()
        return (F.binary_cross_entropy_with_logits(out, x, reduction="sum") + divergence) / len(x)

    return unlabelled(Net(run, encode=mlp(64, 16, depth=1), decode=mlp(8, 64, depth=1)), step, scale=1)


@healthy
def vector_quantized_autoencoder():
    def run(m, x):
        z = m.encode(x).view(-1, 4)
        code = m.codes(torch.cdist(z, m.codes.weight).argmin(1))
        out = m.decode((z + (code - z).detach()).view(len(x), -1))
        return F.mse_loss(out, x) + F.mse_loss(code, z.detach()) + 0.25 * F.mse_loss(z, code.detach())

    model = Net(run, encode=mlp(64, 16, depth=1), codes=nn.Embedding(32, 4), decode=mlp(16, 64, depth=1))
    nn.init.normal_(model.codes.weight, std=0.3)
    return unlabelled(model, lambda m, x: m(x))


@healthy
def discriminator_with_constant_targets_per_term():
    generator = mlp(8, 64, nn.Sigmoid())

    def step(model, x):
        real, fake = model(x), model(generator(torch.randn(len(x), 8)).detach())
        bce = F.binary_cross_entropy_with_logits
        return bce(real, torch.full_like(real, 0.9)) + bce(fake, torch.zeros_like(fake))

    return unlabelled(mlp(64, 1, act=lambda: nn.LeakyReLU(0.2)), step, scale=1)


@healthy
def critic_with_a_gradient_penalty():
    def step(model, x):
        fake = torch.randn_like(x)
        between = torch.lerp(x, fake, torch.rand(len(x), 1)).requires_grad_()
        (slope,) = torch.autograd.grad(model(between).sum(), between, create_graph=True)
        return model(fake).mean() - model(x).mean() + 10 * (slope.norm(dim=1) - 1).square().mean()

    return unlabelled(mlp(64, 1, act=nn.SiLU), step)


@healthy
def coupling_flow_starts_as_the_identity():
    def run(m, x):
        log_det = 0
        for layer in m.layers:
            kept, moved = x.chunk(2, 1)
            shift, log_scale = layer(kept).chunk(2, 1)
            x, log_det = torch.cat([moved * log_scale.tanh().exp() + shift, kept], 1), log_det + log_scale.tanh().sum(1)
        return x.square().sum(1) / 2 - log_det

    model = Net(run, layers=nn.ModuleList(mlp(32, 64, depth=1) for _ in range(2)))
    for layer in model.layers:
        nn.init.zeros_(layer[-1].weight)
        nn.init.zeros_(layer[-1].bias)
    return unlabelled(model, lambda m, x: m(jitter(x)).mean())


# Teachers, pairs and rewards


@healthy
def distillation_with_a_temperature():
    def step(model, batch):
        with torch.no_grad():
            soft = (model.teacher(batch[0]) / 4).softmax(1)
        out = model(batch[0])
        return 16 * F.kl_div((out / 4).log_softmax(1), soft, reduction="batchmean") + F.cross_entropy(out, batch[1])

    model = Net(lambda m, x: m.student(x), student=mlp(depth=1), teacher=trained_mlp().requires_grad_(False))
    return setup(model, digits(), step=step, pretrained=["teacher"])


@healthy
def simsiam_stops_one_gradient():
    def step(model, x):
        (p, a), (q, b) = model(jitter(x)), model(jitter(x))
        return -(F.cosine_similarity(p, b.detach()) + F.cosine_similarity(q, a.detach())).mean() / 2

    model = Net(lambda m, x: (m.predict(z := m.encode(x)), z), encode=mlp(64, 32, nn.BatchNorm1d(32, affine=False)),
                predict=mlp(32, 32, depth=1))  # fmt: skip
    return unlabelled(model, step)


@healthy
def byol_updates_its_target_inside_the_step():
    def step(model, batch):
        with torch.no_grad():
            for slow, fast in zip(model.target.parameters(), model.online.parameters()):
                slow.lerp_(fast, 0.01 * model.training)
            goal = model.target(jitter(batch[0]))
        return F.mse_loss(F.normalize(model(jitter(batch[0]))), F.normalize(goal))

    online = mlp(64, 32, nn.BatchNorm1d(32))
    model = Net(lambda m, x: m.predict(m.online(x)), online=online, predict=mlp(32, 32, depth=1),
                target=copy.deepcopy(online).requires_grad_(False))  # fmt: skip
    return setup(model, digits(), step=step)


@healthy
def barlow_twins_correlates_across_the_batch():
    def step(model, x):
        a, b = ((z - z.mean(0)) / z.std(0) for z in (model(jitter(x)), model(jitter(x))))
        error = (a.T @ b / len(x) - torch.eye(16)).square()
        return error.trace() + 0.05 * (error.sum() - error.trace())

    return unlabelled(mlp(64, 16), step)


@healthy
def two_towers_with_a_learned_temperature():
    def run(m, x):
        return m.log_scale.exp() * F.normalize(m.top(x[:, :32])) @ F.normalize(m.bottom(x[:, 32:])).T

    def step(model, x):
        scores, match = model(x), torch.arange(len(x))
        return (F.cross_entropy(scores, match) + F.cross_entropy(scores.T, match)) / 2

    return unlabelled(Net(run, top=mlp(32, 32), bottom=mlp(32, 32), log_scale=nn.Parameter(torch.tensor(2.66))), step)


@healthy
def mixup_inside_the_step():
    def step(model, batch):
        (x, y), share = batch, torch.distributions.Beta(0.4, 0.4).sample()
        other = torch.randperm(len(x))
        out = model(share * x + (1 - share) * x[other])
        return share * F.cross_entropy(out, y) + (1 - share) * F.cross_entropy(out, y[other])

    return setup(mlp(), digits(), step=step)


@healthy
def cutmix_in_the_collate_function():
    def collate(examples):
        x, y = torch.utils.data.default_collate(examples)
        y, cut = F.one_hot(y, 10).float(), int(torch.randint(4, 9, ()))
        return torch.cat([x[:, :, :cut], x.roll(1, 0)[:, :, cut:]], 2), torch.lerp(y.roll(1, 0), y, cut / 8)

    x, y, *_ = data = images()
    return setup(cnn(), data, train_data=DataLoader(TensorDataset(x, y), 64, shuffle=True, collate_fn=collate))


@healthy
def pairwise_ranking_within_the_batch():
    def loss(scores, y):
        return -F.logsigmoid(scores - scores.T)[y > y.T].mean()

    return setup(mlp(10, 1), diabetes(), loss)


@healthy
def reward_model_scores_chosen_above_rejected():
    def step(model, batch):
        chosen, rejected = model(batch["chosen"]), model(batch["rejected"])
        return F.margin_ranking_loss(chosen, rejected, torch.ones_like(chosen), margin=1.0)

    x, y, *_ = digits()
    pairs = [{"chosen": a, "rejected": b} for a, b in zip(x[y > 4], x[y <= 4])]
    return stepped(mlp(64, 1), DataLoader(pairs, 64, shuffle=True), step)


@healthy
def triplets_mined_from_the_batch():
    def loss(z, y):
        distance, same = torch.cdist(z, z).detach(), y[:, None] == y
        positive, negative = (distance * same).argmax(1), distance.masked_fill(same, torch.inf).argmin(1)
        return F.triplet_margin_loss(z, z[positive], z[negative], margin=0.2)

    return setup(Net(lambda m, x: F.normalize(m.net(x)), net=mlp(64, 16)), digits(), loss)


@healthy
def policy_gradient_on_a_contextual_bandit():
    def loss(out, y):
        policy = torch.distributions.Categorical(logits=out)
        action = policy.sample()
        reward = (action == y).float()
        return -(policy.log_prob(action) * (reward - reward.mean())).mean() - 0.01 * policy.entropy().mean()

    return setup(mlp(), digits(), loss)


@healthy
def q_learning_reads_one_action_per_example():
    def step(model, batch):
        state, action, reward, following = batch
        with torch.no_grad():
            goal = reward + 0.5 * target(following).amax(1)
        return F.smooth_l1_loss(model(state).gather(1, action[:, None])[:, 0], goal)

    x, y, *_ = digits()
    model, action = mlp(64, 2), torch.randint(2, y.shape)
    target = copy.deepcopy(model).requires_grad_(False)
    replay = TensorDataset(x, action, 2.0 * (action == y % 2) - 1, x.roll(-1, 0))
    return stepped(model, DataLoader(replay, 64, shuffle=True), step)


# Experts, graphs and physics


@healthy
def sparse_experts_with_a_balance_loss():
    def run(m, x):
        shares = m.router(x).softmax(1)
        weight, choice = shares.max(1)
        out = torch.zeros(len(x), 96)
        for i, expert in enumerate(m.experts):
            if (chosen := choice == i).any():
                out[chosen] = weight[chosen, None] * expert(x[chosen])
        return m.head(F.relu(m.shared(x) + out)), 16 * (shares.mean(0) * choice.bincount(minlength=16) / len(x)).sum()

    model = Net(run, router=nn.Linear(64, 16), experts=nn.ModuleList(nn.Linear(64, 96) for _ in range(16)),
                shared=nn.Linear(64, 96), head=nn.Linear(96, 10))  # fmt: skip
    return setup(model, digits(), lambda out, y: F.cross_entropy(out[0], y) + 0.01 * out[1])


@healthy
def mixture_of_softmaxes_into_nll():
    def run(m, x):
        return (m.gate(x).softmax(1)[..., None] * m.experts(x).view(-1, 3, 10).softmax(2)).sum(1).log()

    return setup(Net(run, gate=nn.Linear(64, 3), experts=mlp(64, 30)), digits(), F.nll_loss)


@healthy
def graph_convolution_on_one_shared_graph():
    def step(model, graph):
        return F.cross_entropy(model(graph["x"], graph["edges"])[graph["mask"]], graph["y"][graph["mask"]])

    def run(m, x, edges):
        for i, layer in enumerate(m.layers):
            x = layer(x.relu() if i else x)
            x = torch.zeros_like(x).index_add(0, edges[0], x[edges[1]]) / 5
        return x

    x, y = (t[:400] for t in digits()[:2])
    edges = torch.stack([torch.arange(400).repeat_interleave(5), (-torch.cdist(x, x)).topk(5).indices.flatten()])
    graph, known = {"x": x, "y": y, "edges": edges}, torch.arange(400) < 250
    model = Net(run, layers=nn.ModuleList([nn.Linear(64, 48), nn.Linear(48, 10)]))
    return stepped(model, [graph | {"mask": known}], step, [graph | {"mask": ~known}])


@healthy
def graphs_batched_as_one_list_of_nodes():
    def collate(examples):
        x, y = torch.utils.data.default_collate(examples)
        graph, row, column = (x > 0.5).nonzero().T
        return (torch.stack([row / 2 - 1.75, column / 2 - 1.75, x[graph, row, column]], 1), graph), y

    def run(m, batch):
        nodes, graph = batch
        return m.head(torch.zeros(int(graph.max()) + 1, 32).index_add(0, graph, m.node(nodes)) / 10)

    x, y, vx, vy = data = rows()
    return setup(Net(run, node=mlp(3, 32, depth=1), head=mlp(32, 10, depth=1)), data, lr=3e-3,
                 train_data=DataLoader(TensorDataset(x, y), 64, shuffle=True, collate_fn=collate),
                 val_data=DataLoader(TensorDataset(vx, vy), 64, collate_fn=collate))  # fmt: skip


@healthy
def physics_loss_on_input_gradients():
    def step(model, t):
        t = t.clone().requires_grad_()
        u = model(t)
        (slope,) = torch.autograd.grad(u.sum(), t, create_graph=True)
        return (slope + u).square().mean() + (model(torch.zeros(1, 1)) - 1).square().mean()

    return stepped(mlp(1, 1, act=nn.Tanh), Endless(lambda: 2 * torch.rand(64, 1)), step)


@healthy
def sine_network_fits_one_image():
    model = Net(lambda m, x: m.out(torch.sin(30 * m.hidden(torch.sin(30 * m.first(x))))), first=nn.Linear(2, 64),
                hidden=nn.Linear(64, 64), out=nn.Linear(64, 1))  # fmt: skip
    nn.init.uniform_(model.first.weight, -0.5, 0.5)
    nn.init.uniform_(model.hidden.weight, -0.01, 0.01)
    grid = torch.cartesian_prod(*[torch.linspace(-1, 1, 8)] * 2)
    return stepped(model, [(grid, digits()[0][0, :, None])], lambda m, b: F.mse_loss(m(b[0]), b[1]), lr=1e-4)


# Sequences


@healthy
def encoder_decoder_reverses_its_source():
    def run(m, source, prefix):
        source, prefix = (m.tokens(t) + m.places.weight for t in (source, prefix))
        return m.head(m.core(source, prefix, tgt_mask=nn.Transformer.generate_square_subsequent_mask(8)))

    x, _, vx, _ = (t[:, :8] for t in text())
    model = Net(run, tokens=nn.Embedding(VOCAB, 32), places=nn.Embedding(8, 32), head=nn.Linear(32, VOCAB),
                core=nn.Transformer(32, 4, 1, 1, 64, batch_first=True))  # fmt: skip
    vx = vx[~(vx[:, None] == x).all(2).any(1)]
    return setup(model, (x, x.flip(1), vx, vx.flip(1)),
                 step=lambda m, b: token_loss(m(b[0], F.pad(b[1], (1, -1), value=1)), b[1]))  # fmt: skip


@healthy
def masked_language_model_sees_both_sides():
    def hide(x):
        hidden = torch.rand(x.shape) < 0.15
        return x.masked_fill(hidden & (torch.rand(x.shape) < 0.9), 1), x.masked_fill(~hidden, -100)

    x, _, vx, _ = text()
    return setup(gpt(F.scaled_dot_product_attention), (*hide(x), *hide(vx)), token_loss)


@healthy
def bidirectional_tagger():
    x, _, vx, _ = text()
    y, vy = ((F.pad(t, (-1, 1)) == 32).long() + 2 * (F.pad(t, (1, -1)) == 32) for t in (x, vx))
    model = Net(lambda m, x: m.head(m.rnn(m.tokens(x))[0]), tokens=nn.Embedding(VOCAB, 16), head=nn.Linear(32, 4),
                rnn=nn.GRU(16, 16, batch_first=True, bidirectional=True))  # fmt: skip
    model.head.bias.data = (y.flatten().bincount() / y.numel()).log()
    return setup(model, (x, y, vx, vy), token_loss, lr=3e-3)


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
def time_first_batches():
    def collate(examples):
        return tuple(torch.stack(part, 1) for part in zip(*examples))

    x, y, vx, vy = data = text()
    model = Net(lambda m, x: m.head(m.rnn(m.tokens(x))[0]), tokens=nn.Embedding(VOCAB, 32), rnn=nn.LSTM(32, 32),
                head=nn.Linear(32, VOCAB))  # fmt: skip
    return setup(model, data, token_loss, val_data=DataLoader(TensorDataset(vx, vy), 32, collate_fn=collate),
                 train_data=DataLoader(TensorDataset(x, y), 32, shuffle=True, collate_fn=collate))  # fmt: skip


@healthy
def packed_sequences():
    def run(m, x):
        packed = pack_padded_sequence(m.tokens(x), (x != 0).sum(1), batch_first=True, enforce_sorted=False)
        return m.head(pad_packed_sequence(m.rnn(packed)[0], batch_first=True, total_length=x.shape[1])[0])

    x, y, vx, vy = padded_text()
    unseen = ~(vx[:, None] == x).all(2).any(1)
    model = Net(run, tokens=nn.Embedding(VOCAB, 32, padding_idx=0), rnn=nn.GRU(32, 32), head=nn.Linear(32, VOCAB))
    return setup(model, (x, y, vx[unseen], vy[unseen]), lambda out, y: token_loss(out, y, ignore_index=0))


@healthy
def padding_masked_by_hand():
    def loss(out, y):
        return (F.cross_entropy(out.mT, y, reduction="none") * (y != 0)).sum() / (y != 0).sum()

    return setup(gpt(), padded_text(), loss, val_data=None)


@healthy
def prefix_attends_both_ways_and_is_not_scored():
    def attend(q, k, v):
        place = torch.arange(q.shape[2])
        return F.scaled_dot_product_attention(q, k, v, (place <= place[:, None]) | (place < 16))

    x, y, vx, vy = text()
    y, vy = (t.masked_fill(torch.arange(32) < 15, -100) for t in (y, vy))
    return setup(gpt(attend), (x, y, vx, vy), token_loss)


@healthy
def causal_dilated_convolutions():
    def run(m, x):
        h = m.tokens(x).mT
        for conv in m.convs:
            value, gate = conv(F.pad(h, (conv.dilation[0], 0))).chunk(2, 1)
            h = h + value.tanh() * gate.sigmoid()
        return m.head(h)

    convs = nn.ModuleList(nn.Conv1d(32, 64, 2, dilation=d) for d in (1, 2, 4))
    return setup(Net(run, tokens=nn.Embedding(VOCAB, 32), convs=convs, head=nn.Conv1d(32, VOCAB, 1)), text())


@healthy
def forecast_of_a_smooth_series():
    t = torch.arange(2000.0)
    windows = (torch.sin(t / 9) + torch.sin(t / 23) + 0.1 * torch.randn(2000)).unfold(0, 25, 1)
    train, val = windows[:1500], windows[1525:]
    return setup(mlp(24, 1), (train[:, :24], train[:, 24:], val[:, :24], val[:, 24:]), F.mse_loss)


# Targets and batches


@healthy
def several_labels_per_example():
    x, y, vx, vy = digits()
    y, vy = (torch.stack([t % 2 == 0, t > 3, t < 7, t % 3 == 0], 1).float() for t in (y, vy))
    return setup(mlp(64, 4), (x, y, vx, vy), nn.BCEWithLogitsLoss(pos_weight=(1 - y.mean(0)) / y.mean(0)))


@healthy
def missing_targets_dropped_before_the_loss():
    x, y, vx, vy = diabetes()
    y[::5] = vy[::5] = torch.nan
    return setup(mlp(10, 1), (x, y, vx, vy), lambda out, y: F.mse_loss(out[~y.isnan()], y[~y.isnan()]))


@healthy
def missing_features_imputed_by_the_model():
    x, y, vx, vy = cancer()
    x, vx = (t.masked_fill(torch.rand_like(t) < 0.05, torch.nan) for t in (x, vx))
    model = Net(lambda m, x: m.net(torch.cat([x.nan_to_num(), x.isnan()], 1)), net=mlp(60, 1))
    return setup(model, (x, y, vx, vy), nn.BCEWithLogitsLoss())


@healthy
def quantiles_broadcast_on_purpose():
    def pinball(out, y):
        levels = torch.tensor([0.1, 0.5, 0.9])
        return torch.maximum(levels * (y - out), (levels - 1) * (y - out)).mean()

    return setup(mlp(10, 3), diabetes(), pinball)


@healthy
def counts_under_a_poisson_loss():
    x, y, vx, vy = diabetes()
    data = x, torch.poisson((y / 2).exp()), vx, torch.poisson((vy / 2).exp())
    return setup(mlp(10, 1, nn.Softplus()), data, nn.PoissonNLLLoss(log_input=False))


@healthy
def dice_on_probabilities_plus_bce_on_scores():
    def loss(out, y):
        dice = 2 * (out.sigmoid() * y).sum() / (out.sigmoid().sum() + y.sum())
        return 1 - dice + F.binary_cross_entropy_with_logits(out, y)

    return setup(segmenter(1), masks(lambda x: (x > 0.5).float()), loss)


@healthy
def model_rescales_raw_inputs_and_outputs():
    x, y, vx, vy = diabetes(raw_targets=True)
    model = Net(lambda m, x: 152 + 77 * m.net((x - 500) / 200), net=mlp(10, 1))
    return setup(model, (500 + 200 * x, y, 500 + 200 * vx, vy), F.mse_loss)


@healthy
def nested_batches_and_two_weighted_heads():
    def loader(x, y, shuffle):
        examples = [{"id": f"scan-{i}", "index": i, "halves": list(a.chunk(2)), "goals": {"digit": b, "odd": b % 2.0}}
                    for i, (a, b) in enumerate(zip(x, y))]  # fmt: skip
        return DataLoader(examples, 64, shuffle=shuffle)

    def step(model, batch):
        out, goals = model(*batch["halves"]), batch["goals"]
        losses = [F.cross_entropy(out[0], goals["digit"]), F.binary_cross_entropy_with_logits(out[1], goals["odd"])]
        return (torch.stack(losses) / model.log_var.exp() + model.log_var).sum()

    x, y, vx, vy = digits()
    model = Net(lambda m, a, b: (m.digit(h := F.relu(m.top(a) + m.bottom(b))), m.odd(h)[:, 0]), top=nn.Linear(32, 96),
                bottom=nn.Linear(32, 96), digit=nn.Linear(96, 10), odd=nn.Linear(96, 1),
                log_var=nn.Parameter(torch.zeros(2)))  # fmt: skip
    return stepped(model, loader(x, y, True), step, loader(vx, vy, False))


@healthy
def endless_stream_drawn_with_replacement():
    x, y, *_ = data = digits()
    stream = Endless(lambda: (x[i := int(torch.randint(len(x), ()))], y[i]))
    return setup(mlp(), data, train_data=DataLoader(stream, 64))


@healthy
def sampler_balances_a_rare_class():
    x, y, *_ = data = rare_eights()
    sampler = WeightedRandomSampler(1 / y[:, 0].long().bincount()[y[:, 0].long()], len(y))
    loader = DataLoader(TensorDataset(x, y), 64, sampler=sampler)
    return setup(mlp(64, 1), data, nn.BCEWithLogitsLoss(), train_data=loader)


@healthy
def few_categories_recur_in_both_splits():
    x = torch.randint(3, (1500, 3))
    y = (x[:, 0] + x[:, 1] * x[:, 2] + (torch.rand(1500) < 0.2)) % 3
    return setup(mlp(9, 3), split(F.one_hot(x).flatten(1), y, standardize=False))


# Layers


@healthy
def sparse_matrix_factorization():
    pairs = torch.cartesian_prod(torch.arange(100), torch.arange(40))[torch.randperm(4000)]
    ratings = (torch.randn(100, 2) @ torch.randn(2, 40) / 2**0.5)[pairs[:, 0], pairs[:, 1]]
    model = Net(lambda m, x: (m.users(x[:, 0]) * m.items(x[:, 1])).sum(1), users=nn.Embedding(100, 8, sparse=True),
                items=nn.Embedding(5000, 8, sparse=True))  # fmt: skip
    for p in model.parameters():
        nn.init.normal_(p, std=0.1)
    return setup(model, (pairs[:3200], ratings[:3200], pairs[3200:], ratings[3200:]), F.mse_loss,
                 optimizer=torch.optim.SparseAdam(model.parameters(), 0.02))  # fmt: skip


@healthy
def lazy_layers_not_yet_run():
    layers = nn.LazyConv2d(8, 3), nn.LazyBatchNorm2d(), nn.ReLU(), nn.Flatten(), nn.LazyLinear(10)
    return setup(nn.Sequential(*layers), images())


@healthy
def parametrized_weights():
    model = mlp()
    parametrizations.spectral_norm(model[0])
    parametrizations.orthogonal(model[2])
    parametrizations.weight_norm(model[4])
    return setup(model, digits())


@healthy
def autocast_with_float32_weights():
    def step(model, batch):
        with torch.autocast("cpu", torch.bfloat16):
            return F.cross_entropy(model(batch[0]), batch[1])

    return setup(mlp(), digits(), step=step)


@healthy
def reentrant_gradient_checkpointing():
    def run(m, x):
        return m.head(checkpoint(m.block, m.stem(x).relu(), use_reentrant=True))

    block = mlp(96, 96, nn.ReLU(), nn.Dropout(0.1), depth=1)
    return setup(Net(run, stem=nn.Linear(64, 96), block=block, head=nn.Linear(96, 10)), digits())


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
def tiny_layer_scale_on_each_branch():
    blocks = [Net(lambda m, x: x + m.scale * m.branch(m.norm(x)), scale=nn.Parameter(torch.full((32,), 1e-6)),
                  norm=nn.LayerNorm(32), branch=mlp(32, 32, depth=1, act=nn.GELU)) for _ in range(3)]  # fmt: skip
    return setup(nn.Sequential(nn.Linear(64, 32), *blocks, nn.Linear(32, 10)), digits())


@healthy
def one_cell_applied_to_every_row():
    def run(m, x):
        h = m.start.expand(len(x), -1)
        for row in x.unbind(1):
            h = m.cell(row, h)
        return m.head(h)

    return setup(Net(run, start=nn.Parameter(torch.zeros(48)), cell=nn.GRUCell(8, 48), head=nn.Linear(48, 10)), rows())


@healthy
def binary_activations_with_a_straight_through_gradient():
    def run(m, x):
        h = m.norm(m.first(x)).clamp(-1, 1)
        return m.head(h + (h.sign() - h).detach())

    return setup(Net(run, first=nn.Linear(64, 96), norm=nn.BatchNorm1d(96), head=nn.Linear(96, 10)), digits())


@healthy
def logistic_regression_from_zero():
    model = nn.Linear(30, 1)
    nn.init.zeros_(model.weight)
    return setup(model, cancer(), nn.BCEWithLogitsLoss(), lr=1e-2)


# Optimizers and schedules


@healthy
def full_batch_lbfgs():
    x, y, *_ = data = digits()
    model = mlp(depth=1, act=nn.Tanh)
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=5, line_search_fn="strong_wolfe")
    return setup(model, data, train_data=[(x, y)], optimizer=optimizer)


@healthy
def nesterov_under_one_cycle():
    s = optimized(torch.optim.SGD, 0.1, momentum=0.9, nesterov=True, weight_decay=5e-4)
    s.scheduler = lr_scheduler.OneCycleLR(s.optimizer, 0.2, total_steps=300)
    return s


@healthy
def warmup_then_cosine_down_to_zero():
    s = optimized(torch.optim.AdamW, 3e-3, weight_decay=0.1)
    warmup = lr_scheduler.LinearLR(s.optimizer, 1e-8, total_iters=20)
    cosine = lr_scheduler.CosineAnnealingLR(s.optimizer, 280)
    s.scheduler = lr_scheduler.SequentialLR(s.optimizer, [warmup, cosine], [20])
    return s


@healthy
def step_decay_meant_for_epochs():
    s = optimized(torch.optim.RMSprop, 1e-3)
    s.scheduler = lr_scheduler.StepLR(s.optimizer, 30, 0.1)
    return s


@healthy
def rate_reduced_on_a_plateau():
    s = optimized(torch.optim.Adagrad, 0.02)
    s.scheduler = lr_scheduler.ReduceLROnPlateau(s.optimizer, patience=50)
    return s


@healthy
def adafactor_with_relative_steps():
    return optimized(torch.optim.Adafactor)


@healthy
def likelihood_maximized_by_the_optimizer():
    s = optimized(torch.optim.Adam, maximize=True)
    s.loss_fn = lambda out, y: out.log_softmax(1).gather(1, y[:, None]).mean()
    return s
