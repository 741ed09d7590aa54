"""Further healthy set-ups: unusual losses, models, data and optimizers that are all correct."""

import copy
import math

import torch
import torch.nn.functional as F
from setups import (
    CONTEXT, VOCAB, Mapped, Net, cancer, characters, cnn, diabetes, digits, gpt, healthy, images, jitter, masks, mlp,
    reinit, resnet, rows, setup, split, text, token_loss, train, trained_mlp,
)  # fmt: skip
from sklearn import datasets
from torch import distributions, nn
from torch.optim import SGD, AdamW, lr_scheduler
from torch.utils.data import DataLoader, IterableDataset, Sampler, TensorDataset


def apart(x, y):
    """The first four fifths for training and the rest for validation, values unchanged."""
    n = len(x) * 4 // 5
    return x[:n], y[:n], x[n:], y[n:]


def relabelled(data, change):
    x, y, vx, vy = data
    return x, change(y), vx, change(vy)


def last_state(inputs, outputs):
    return Net(lambda m, x: m.head(m.rnn(x)[0][:, -1]), rnn=nn.GRU(inputs, 32, batch_first=True),
               head=nn.Linear(32, outputs))  # fmt: skip


def writer(mix, **parts):
    """A next-character model whose context comes from `mix(m, embeddings)`."""
    return Net(lambda m, x: m.head(mix(m, m.embed(x))), embed=nn.Embedding(VOCAB, 32), head=nn.Linear(32, VOCAB),
               **parts)  # fmt: skip


def under(make, schedule=None):
    """The plain digit classifier under the optimizer `make(parameters)`."""
    model = mlp()
    optimizer = make(list(model.parameters()))
    return setup(model, digits(), optimizer=optimizer, scheduler=schedule and schedule(optimizer))


# Losses and heads


@healthy
def brier_score_on_softmax_outputs():
    return setup(mlp(64, 10, nn.Softmax(1)), relabelled(digits(), lambda y: F.one_hot(y).float()), nn.MSELoss())


@healthy
def cross_entropy_spelled_with_logsumexp():
    return setup(mlp(), digits(), lambda out, y: (out.logsumexp(1) - out[torch.arange(len(y)), y]).mean())


@healthy
def generalized_cross_entropy_on_noisy_labels():
    x, y, vx, vy = digits()
    y = torch.where(torch.rand(len(y)) < 0.3, torch.randint_like(y, 10), y)
    return setup(mlp(), (x, y, vx, vy), lambda out, y: (1 - out.softmax(1).gather(1, y[:, None]) ** 0.7).mean() / 0.7)


@healthy
def hinge_on_signed_labels():
    return setup(mlp(30, 1), relabelled(cancer(), lambda y: 2 * y - 1), lambda out, y: (1 - out * y).relu().mean())


@healthy
def ordinal_thresholds_share_one_score():
    model = Net(lambda m, x: m.net(x) - m.cuts, net=mlp(10, 1), cuts=nn.Parameter(torch.linspace(-1, 1, 3)))
    data = relabelled(diabetes(), lambda y: (y > torch.tensor([-0.7, 0.0, 0.7])).float())
    return setup(model, data, nn.BCEWithLogitsLoss())


@healthy
def cox_partial_likelihood_over_risk_sets():
    def loss(out, y):
        risk = out[y[:, 0].argsort(descending=True), 0]
        return (risk.logcumsumexp(0) - risk).mean()

    return setup(mlp(10, 1), diabetes(raw_targets=True), loss)


@healthy
def mixture_density_head():
    def loss(out, y):
        weight, mean, spread = out.chunk(3, 1)
        return -(weight.log_softmax(1) + distributions.Normal(mean, spread.exp()).log_prob(y)).logsumexp(1).mean()

    return setup(mlp(10, 9), diabetes(), loss)


@healthy
def one_minus_the_batch_correlation():
    return setup(mlp(10, 1), diabetes(), lambda out, y: 1 - torch.corrcoef(torch.cat([out, y], 1).T)[0, 1])


@healthy
def evidential_head_with_positive_outputs():
    def loss(evidence, y):
        alpha = evidence + 1
        return (alpha.sum(1).digamma() - alpha.gather(1, y[:, None])[:, 0].digamma()).mean()

    return setup(mlp(64, 10, nn.Softplus()), digits(), loss)


@healthy
def logits_capped_by_a_wide_tanh():
    return setup(gpt(), text(), lambda out, y: token_loss(30 * (out / 30).tanh(), y) + 1e-4 * out.logsumexp(2).mean())


@healthy
def negative_distances_to_prototypes_as_logits():
    model = Net(lambda m, x: -torch.cdist(m.net(x), m.centres), net=mlp(64, 16),
                centres=nn.Parameter(0.3 * torch.randn(10, 16)))  # fmt: skip
    return setup(model, digits())


@healthy
def cosine_head_with_a_margin():
    model = Net(lambda m, x: F.normalize(m.net(x)) @ F.normalize(m.centres).T, net=mlp(64, 64),
                centres=nn.Parameter(torch.randn(10, 64)))  # fmt: skip
    return setup(model, digits(), lambda out, y: F.cross_entropy(16 * (out - 0.2 * F.one_hot(y, 10)), y))


@healthy
def confidence_penalty_subtracts_the_entropy():
    def loss(out, y):
        return F.cross_entropy(out, y) - 0.1 * distributions.Categorical(logits=out).entropy().mean()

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
def pseudo_labels_masked_until_the_model_is_confident():
    def step(model, batch):
        x, y = batch
        confidence, guess = model(x[8:]).detach().softmax(1).max(1)
        extra = F.cross_entropy(model(jitter(x[8:])), guess, reduction="none") * (confidence > 0.95)
        return F.cross_entropy(model(x[:8]), y[:8]) + extra.mean()

    return setup(mlp(), digits(), step=step)


@healthy
def most_training_labels_withheld_as_minus_one():
    x, y, vx, vy = digits()
    return setup(mlp(), (x, y.masked_fill(torch.rand(len(y)) < 0.7, -1), vx, vy), nn.CrossEntropyLoss(ignore_index=-1))


@healthy
def sources_matched_by_their_best_permutation():
    def loss(out, y):
        return torch.minimum((out - y).square().mean(1), (out - y.flip(1)).square().mean(1)).mean()

    x = torch.randn(1000, 6)
    y = torch.stack([x[:, :3].mean(1) + 1, x[:, 3:].mean(1) - 1], 1)
    y = torch.where(torch.rand(1000, 1) < 0.5, y, y.flip(1))
    return setup(mlp(6, 2), apart(x, y), loss)


@healthy
def angles_compared_modulo_a_turn():
    angle = 2 * math.pi * torch.rand(1000, 1)
    x = torch.cat([angle.cos(), angle.sin()], 1) + 0.1 * torch.randn(1000, 2)
    return setup(mlp(2, 1), apart(x, angle), lambda out, y: (1 - (out - y).cos()).mean())


@healthy
def relu_output_for_pixels_that_are_never_negative():
    x, _, vx, _ = digits(1)
    model = mlp(64, 64, nn.ReLU())
    nn.init.constant_(model[-2].bias, 0.3)
    return setup(model, (x, x, vx, vx), nn.MSELoss())


@healthy
def grey_levels_as_soft_binary_targets():
    x, _, vx, _ = digits(1)
    return setup(mlp(64, 64), (x, x, vx, vx), nn.BCEWithLogitsLoss(reduction="sum"))


@healthy
def loss_in_bits_divided_for_accumulation():
    return setup(gpt(), text(), lambda out, y: F.cross_entropy(out.mT, y) / math.log(2) / 16)


@healthy
def heatmap_softmax_over_pixels():
    place = torch.randint(64, (800,))
    x = (3 * F.one_hot(place) + torch.randn(800, 64)).view(-1, 1, 8, 8)
    model = nn.Sequential(nn.Conv2d(1, 8, 3, padding=1), nn.GELU(), nn.Conv2d(8, 1, 1), nn.Flatten())
    return setup(model, apart(x, place))


# Models


@healthy
def episodes_classify_queries_by_support_means():
    x, y, *_ = data = digits()
    pools = [x[y == c] for c in range(10)]
    episodes = [torch.stack([pools[c][torch.randperm(100)[:6]] for c in torch.randperm(10)[:5]]) for _ in range(30)]

    def step(model, episode):
        h = model(episode)
        scores = -torch.cdist(h[:, 3:].flatten(0, 1), h[:, :3].mean(1)).square()
        return F.cross_entropy(scores, torch.arange(5).repeat_interleave(3))

    return setup(mlp(64, 16), data, train_data=episodes, val_data=None, step=step)


@healthy
def one_bag_of_instances_in_each_batch():
    x, y, *_ = data = digits()
    bags = [(a, (b == 0).any().float()[None]) for a, b in zip(x.split(7), y.split(7))]
    model = Net(lambda m, x: m.head((m.score(h := m.net(x)).softmax(0) * h).sum(0)), net=mlp(64, 32),
                score=nn.Linear(32, 1), head=nn.Linear(32, 1))  # fmt: skip
    return setup(model, data, nn.BCEWithLogitsLoss(), train_data=bags, val_data=None)


@healthy
def linear_attention_by_running_sums():
    def attend(q, k, v):
        q, k = F.elu(q) + 1, F.elu(k) + 1
        return (q @ k.mT).tril() @ v / (q * k.cumsum(2)).sum(-1, keepdim=True)

    return setup(gpt(attend), text(), token_loss)


@healthy
def causal_convolution_through_the_fourier_transform():
    def mix(m, h):
        spectrum = torch.fft.rfft(h, 2 * CONTEXT, 1) * torch.fft.rfft(m.kernel, 2 * CONTEXT, 0)
        return F.gelu(h + torch.fft.irfft(spectrum, dim=1)[:, :CONTEXT])

    return setup(writer(mix, kernel=nn.Parameter(0.05 * torch.randn(CONTEXT, 32))), text(), token_loss)


@healthy
def softmax_stabilized_by_the_unmasked_maximum():
    def attend(q, k, v):
        scores = q @ k.mT / 12**0.5
        weights = (scores - scores.amax(-1, keepdim=True)).exp().tril()
        return weights / weights.sum(-1, keepdim=True) @ v

    return setup(gpt(attend), text(), token_loss)


@healthy
def right_to_left_language_model():
    x, y, vx, vy = text()
    model = writer(lambda m, h: m.rnn(h.flip(1))[0].flip(1), rnn=nn.GRU(32, 32, batch_first=True))
    return setup(model, (y, x, vy, vx), token_loss)


@healthy
def second_head_predicts_two_tokens_ahead():
    def step(model, batch):
        h = model.rnn(model.embed(batch[0]))[0]
        return token_loss(model.head(h), batch[1]) + 0.3 * token_loss(model.far(h[:, :-1]), batch[1][:, 1:])

    return setup(writer(None, rnn=nn.GRU(32, 32, batch_first=True), far=nn.Linear(32, VOCAB)), text(), step=step)


@healthy
def decoder_shifts_its_own_input_right():
    model = writer(lambda m, h: m.rnn(F.pad(h, (0, 0, 1, -1)))[0], rnn=nn.GRU(32, 32, batch_first=True))
    return setup(model, text(shift=0), token_loss)


@healthy
def bigram_table_starts_at_zero():
    return setup(nn.Embedding.from_pretrained(torch.zeros(VOCAB, VOCAB), freeze=False), text(), token_loss, lr=0.03)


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


@healthy
def masked_convolution_models_pixels_in_order():
    x, _, vx, _ = ((t > 0.5).float() for t in images(1))
    mask = (torch.arange(25) < 12).view(5, 5)
    model = Net(lambda m, x: m.head(F.conv2d(x, m.conv.weight * mask, m.conv.bias, padding=2).relu()),
                conv=nn.Conv2d(1, 16, 5), head=nn.Conv2d(16, 1, 1))  # fmt: skip
    return setup(model, (x, x, vx, vx), nn.BCEWithLogitsLoss())


@healthy
def class_token_and_positions_start_at_zero():
    def run(m, x):
        return m.head(m.encoder(torch.cat([m.token.expand(len(x), 1, 32), m.embed(x)], 1) + m.places)[:, 0])

    layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
    model = Net(run, token=nn.Parameter(torch.zeros(32)), places=nn.Parameter(torch.zeros(9, 32)),
                embed=nn.Linear(8, 32), encoder=nn.TransformerEncoder(layer, 2), head=nn.Linear(32, 10))  # fmt: skip
    return setup(model, rows())


@healthy
def gates_and_modulation_start_at_zero():
    def run(m, x):
        h = m.embed(x)
        shift, scale, gate = m.modulate(F.silu(h)).chunk(3, 1)
        return m.head(h + gate * m.branch(F.layer_norm(h, (32,)) * (1 + scale) + shift))

    model = Net(run, embed=nn.Linear(64, 32), modulate=reinit(nn.Linear(32, 96), nn.init.zeros_), branch=mlp(32, 32),
                head=reinit(nn.Linear(32, 10), nn.init.zeros_))  # fmt: skip
    return setup(model, digits())


@healthy
def spatial_transformer_starts_as_the_identity():
    def run(m, x):
        grid = F.affine_grid(m.locate(x.flatten(1)).view(-1, 2, 3), x.shape, align_corners=False)
        return m.net(F.grid_sample(x, grid, align_corners=False))

    locate = mlp(64, 6, depth=1)
    nn.init.zeros_(locate[-1].weight)
    locate[-1].bias.data = torch.eye(2, 3).flatten()
    return setup(Net(run, locate=locate, net=cnn()), images())


@healthy
def hypernetwork_writes_the_head():
    model = Net(lambda m, x: F.linear(m.net(x), m.hyper(m.codes)), net=mlp(64, 32, nn.ReLU()), hyper=mlp(8, 32),
                codes=nn.Parameter(torch.randn(10, 8)))  # fmt: skip
    return setup(model, digits())


@healthy
def ode_field_evaluated_at_every_solver_step():
    def run(m, x):
        h = m.embed(x)
        for _ in range(6):
            h = h + m.field(h + m.field(h) / 12) / 6
        return m.head(h)

    model = Net(run, embed=nn.Linear(64, 32), field=mlp(32, 32, depth=1, act=nn.Tanh), head=nn.Linear(32, 10))
    return setup(model, digits())


@healthy
def squares_are_the_only_non_linearity():
    return setup(Net(lambda m, x: m.head(m.a(x) * m.b(x)), a=nn.Linear(64, 48), b=nn.Linear(64, 48),
                     head=nn.Linear(48, 10)), digits())  # fmt: skip


@healthy
def wide_dictionary_keeps_its_top_four_units():
    def run(m, x):
        top = m.encoder(x).topk(4)
        return m.decoder(torch.zeros(len(x), 256).scatter(1, top.indices, top.values.relu()))

    x, _, vx, _ = digits()
    return setup(Net(run, encoder=nn.Linear(64, 256), decoder=nn.Linear(256, 64)), (x, x, vx, vx), nn.MSELoss())


@healthy
def complex_weights_on_a_spectrum():
    model = Net(lambda m, x: m.head((torch.fft.rfft(x, norm="ortho") @ m.w).abs()), head=nn.Linear(48, 10),
                w=nn.Parameter(torch.randn(33, 48, dtype=torch.cfloat) / 6))  # fmt: skip
    return setup(model, digits())


@healthy
def auxiliary_head_runs_only_in_training():
    def run(m, x):
        h = m.body(x)
        return (m.head(h), m.aux(h)) if m.training else (m.head(h),)

    model = Net(run, body=mlp(64, 96, nn.ReLU()), head=nn.Linear(96, 10), aux=nn.Linear(96, 10))
    return setup(model, digits(), lambda out, y: sum(w * F.cross_entropy(o, y) for w, o in zip((1, 0.4), out)))


@healthy
def probabilities_returned_only_in_eval():
    model = Net(lambda m, x: m.net(x) if m.training else m.net(x).softmax(1), net=mlp())
    return setup(model, digits(), val_data=None)


@healthy
def each_batch_trains_the_head_of_its_own_task():
    x, y, *_ = data = digits()
    batches = [(a, b // 5 if i % 2 else b % 2, i % 2) for i, (a, b) in enumerate(zip(x.split(64), y.split(64)))]
    model = Net(lambda m, x, task: m.heads[task](m.body(x)), body=mlp(64, 96, nn.ReLU()),
                heads=nn.ModuleList(nn.Linear(96, 2) for _ in range(2)))  # fmt: skip
    return setup(model, data, train_data=batches, val_data=None, step=lambda m, b: F.cross_entropy(m(b[0], b[2]), b[1]))


@healthy
def probe_trained_on_detached_features():
    def step(model, batch):
        h = model.encoder(batch[0])
        return F.mse_loss(model.decoder(h), batch[0]) + F.cross_entropy(model.probe(h.detach()), batch[1])

    return setup(Net(None, encoder=mlp(64, 16), decoder=mlp(16, 64), probe=nn.Linear(16, 10)), digits(), step=step)


@healthy
def inner_gradient_step_inside_the_loss():
    def step(model, batch):
        (x, qx), (y, qy), weights = batch[0].chunk(2), batch[1].chunk(2), dict(model.named_parameters())
        with torch.enable_grad():
            grads = torch.autograd.grad(F.cross_entropy(model(x), y), list(weights.values()), create_graph=True)
        fast = {name: w - 0.1 * g for (name, w), g in zip(weights.items(), grads)}
        return F.cross_entropy(torch.func.functional_call(model, fast, qx), qy)

    return setup(mlp(), digits(), step=step)


@healthy
def adversarial_examples_made_inside_the_step():
    def step(model, batch):
        x = batch[0].clone().requires_grad_()
        with torch.enable_grad():
            (grad,) = torch.autograd.grad(F.cross_entropy(model(x), batch[1]), x)
        return F.cross_entropy(model(batch[0] + 0.1 * grad.sign()), batch[1])

    return setup(mlp(), digits(), step=step)


# Frozen and pretrained parts


@healthy
def frozen_random_reservoir_with_a_trained_readout():
    model = Net(lambda m, x: m.head(m.rnn(x)[0][:, -1]), head=nn.Linear(128, 10),
                rnn=nn.RNN(8, 128, batch_first=True).requires_grad_(False))  # fmt: skip
    return setup(model, rows(), lr=1e-2)


@healthy
def only_biases_are_fine_tuned():
    model = trained_mlp()
    for name, p in model.named_parameters():
        p.requires_grad_(name.endswith("bias"))
    return setup(model, digits(), pretrained=True)


@healthy
def trained_batch_norm_held_in_eval():
    class Held(nn.BatchNorm2d):
        def train(self, mode=True):
            return super().train(False)

    source, model = setup(cnn(), images(), lr=3e-3), cnn(Held).train()
    train(source, 50)
    model.load_state_dict(source.model.state_dict())
    return setup(model, images(), lr=1e-4, pretrained=True)


@healthy
def pruned_to_a_tenth_of_its_weights():
    model = trained_mlp()
    for layer in model[0], model[2]:
        keep = layer.weight.abs() > layer.weight.abs().quantile(0.9)
        layer.weight.data *= keep
        layer.weight.register_hook(keep.mul)
    return setup(model, digits(), pretrained=True)


@healthy
def perceptual_loss_through_a_frozen_outside_network():
    judge = trained_mlp()[:-1].requires_grad_(False)
    x, _, vx, _ = digits()
    return setup(mlp(64, 64), (x, x, vx, vx), lambda out, y: F.l1_loss(out, y) + F.mse_loss(judge(out), judge(y)))


@healthy
def preference_loss_starts_equal_to_its_reference():
    model = trained_mlp()
    reference = copy.deepcopy(model).requires_grad_(False)

    def step(model, batch):
        x, y = batch
        gain = model(x).log_softmax(1) - reference(x).log_softmax(1)
        return -F.logsigmoid(0.1 * (gain.gather(1, y[:, None]) - gain.gather(1, (y[:, None] + 1) % 10))).mean()

    return setup(model, digits(), step=step, pretrained=True)


@healthy
def averaged_copy_kept_inside_the_model():
    net = mlp()
    return setup(Net(lambda m, x: m.net(x), net=net, average=copy.deepcopy(net).requires_grad_(False)), digits())


# Data


@healthy
def four_rows_of_exclusive_or():
    x, y = torch.tensor([[0.0, 0], [0, 1], [1, 0], [1, 1]]), torch.tensor([[0.0], [1], [1], [0]])
    return setup(mlp(2, 1), (x, y, x, y), nn.BCEWithLogitsLoss(), train_data=[(x, y)], val_data=None)


@healthy
def sorted_iris_in_one_full_batch():
    x, y, vx, vy = data = split(*datasets.load_iris(return_X_y=True))
    return setup(mlp(4, 3), data, train_data=[(x[y.argsort()], y.sort().values)], val_data=[(vx, vy)])


@healthy
def parity_that_no_single_bit_predicts():
    x = torch.randint(2, (2000, 24)) * 2.0 - 1
    return setup(mlp(24, 2), apart(x, (x[:, :3].prod(1) > 0).long()), lr=3e-3)


@healthy
def modular_addition_under_strong_decay():
    x = torch.cartesian_prod(torch.arange(23), torch.arange(23))[torch.randperm(529)]
    model = nn.Sequential(nn.Embedding(23, 32), nn.Flatten(), mlp(64, 23, depth=1))
    return setup(model, apart(x, x.sum(1) % 23), optimizer=AdamW(model.parameters(), 3e-3, weight_decay=1.0))


@healthy
def smooth_function_of_one_variable():
    x = 4 * torch.rand(600, 1) - 2
    return setup(mlp(1, 1), apart(x, x + 0.3 * (3 * x).sin()), nn.MSELoss())


@healthy
def next_state_is_close_to_the_current_one():
    x = torch.randn(1000, 2)
    y = x + 0.05 * torch.stack([x[:, 1], -x[:, 0].sin()], 1)
    return setup(Net(lambda m, x: x + m.net(x), net=mlp(2, 2)), apart(x, y), nn.MSELoss())


@healthy
def overlapping_windows_split_by_time():
    series = (torch.arange(1500) / 5).sin() + 0.3 * torch.randn(1500)
    a, b = series[:1200].unfold(0, 20, 1), series[1200:].unfold(0, 20, 1)
    return setup(last_state(1, 4), (a[:, :16, None], a[:, 16:], b[:, :16, None], b[:, 16:]), nn.MSELoss())


@healthy
def bags_of_words_in_sparse_batches():
    x = (torch.rand(800, 500) < 0.02).float()
    y = (x[:, :100].sum(1) > x[:, 100:200].sum(1)).long()
    batches = [(a.to_sparse(), b) for a, b in zip(x.split(50), y.split(50))]
    return setup(mlp(500, 2), apart(x, y), train_data=batches[:13], val_data=batches[13:])


@healthy
def flat_ids_with_offsets():
    def collate(items):
        lengths = torch.tensor([4 + int(a[0]) % 20 for a, _ in items])
        pieces = [a[:n] for (a, _), n in zip(items, lengths)]
        return torch.cat(pieces), lengths.cumsum(0) - lengths, torch.stack([(p == ord("a")).any() for p in pieces])

    x, y, *_ = data = text()
    model = Net(lambda m, *bag: m.head(m.bag(*bag)), bag=nn.EmbeddingBag(VOCAB, 16), head=nn.Linear(16, 2))
    return setup(model, data, train_data=DataLoader(TensorDataset(x, y), 64, True, collate_fn=collate), val_data=None,
                 step=lambda m, b: F.cross_entropy(m(b[0], b[1]), b[2].long()), lr=1e-2)  # fmt: skip


@healthy
def category_ids_stored_in_a_float_column():
    x, shop = torch.randn(2000, 5), torch.randint(400, (2000, 1))
    model = Net(lambda m, x: m.net(torch.cat([x[:, 1:], m.shops(x[:, 0].long())], 1)), shops=nn.Embedding(400, 4),
                net=mlp(9, 1))  # fmt: skip
    y = 0.6 * (x[:, :1] * x[:, 1:2] + x[:, 2:3] + shop % 2 - 0.5)
    return setup(model, apart(torch.cat([shop, x], 1), y), nn.MSELoss())


@healthy
def byte_images_in_channels_last_order():
    x, y, vx, vy = digits(255, (8, 8, 1))
    model = Net(lambda m, x: m.net(x.permute(0, 3, 1, 2) / 127.5 - 1), net=cnn(lambda c: nn.GroupNorm(4, c)))
    return setup(model, (x.byte(), y, vx.byte(), vy))


@healthy
def batches_carry_names_and_row_numbers():
    x, y, *_ = data = digits()
    items = [{"x": a, "y": b, "row": i, "path": f"{b}/{i}.png", "digit": int(b)} for i, (a, b) in enumerate(zip(x, y))]
    return setup(mlp(), data, train_data=DataLoader(items, 64, shuffle=True), val_data=None,
                 step=lambda m, b: F.cross_entropy(m(b["x"]), b["y"]))  # fmt: skip


@healthy
def validation_sorted_by_class():
    x, y, vx, vy = digits()
    return setup(mlp(), (x, y, vx[vy.argsort()], vy.sort().values))


@healthy
def training_crops_are_smaller_than_validation_images():
    x, y, vx, vy = masks(lambda x: (x[:, 0] > 0.4).long())
    model = nn.Sequential(nn.Conv2d(1, 8, 3, padding=1), nn.PReLU(), nn.Conv2d(8, 2, 1))
    return setup(model, (x[..., 1:7, 1:7], y[..., 1:7, 1:7], vx, vy))


@healthy
def half_of_each_training_image_is_erased():
    x, y, *_ = data = digits(1)
    erased = Mapped(x, y, lambda v: v * (torch.rand(64) > 0.5 * torch.rand(())))
    return setup(mlp(), data, train_data=DataLoader(erased, 64, shuffle=True))


@healthy
def four_classes_with_eight_examples_each_per_batch():
    x, y, *_ = data = digits()
    pools = [(y == c).nonzero()[:, 0] for c in range(10)]

    class Grouped(Sampler):
        def __iter__(self):
            for _ in range(40):
                yield [int(i) for c in torch.randperm(10)[:4] for i in pools[c][torch.randperm(len(pools[c]))[:8]]]

    return setup(mlp(), data, train_data=DataLoader(TensorDataset(x, y), batch_sampler=Grouped()))


@healthy
def workers_stream_their_own_shards():
    x, y, *_ = data = digits()

    class Shards(IterableDataset):
        def __iter__(self):
            worker = torch.utils.data.get_worker_info()
            part = slice(worker.id, None, worker.num_workers) if worker else slice(None)
            return zip(x[part], y[part])

    return setup(mlp(), data, train_data=DataLoader(Shards(), 64, num_workers=2))


@healthy
def examples_simulated_afresh_whatever_the_index():
    class Simulated(torch.utils.data.Dataset):
        def __len__(self):
            return 1024

        def __getitem__(self, _):
            mean = torch.randn(1)
            return mean + torch.randn(8), mean

    return setup(mlp(8, 1), diabetes(), nn.MSELoss(), train_data=DataLoader(Simulated(), 64), val_data=None)


# Optimizers and schedules


@healthy
def hand_written_sign_descent():
    class Sign(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self, closure=None):
            for group in self.param_groups:
                for p in group["params"]:
                    if p.grad is not None:
                        p.sub_(p.grad.sign(), alpha=group["lr"])

    return under(lambda p: Sign(p, {"lr": 3e-4}))


@healthy
def inverse_square_root_schedule_over_a_base_rate_of_two():
    def factor(step):
        return min((step + 1) ** -0.5, (step + 1) / 4000**1.5) / 512**0.5

    return under(lambda p: torch.optim.Adam(p, 2.0, (0.9, 0.98), 1e-9), lambda o: lr_scheduler.LambdaLR(o, factor))


@healthy
def restarts_return_from_a_rate_near_zero():
    return under(AdamW, lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 10, 2))


@healthy
def cyclic_rate_starts_almost_at_zero():
    return under(lambda p: SGD(p, 1e-8, 0.9), lambda o: lr_scheduler.CyclicLR(o, 1e-8, 0.1, 50))


@healthy
def backbone_waits_while_the_head_warms_up():
    model = Net(lambda m, x: m.head(m.backbone(x)), backbone=trained_mlp()[:-1], head=nn.Linear(96, 10))
    optimizer = AdamW([{"params": model.backbone.parameters(), "lr": 1e-4}, {"params": model.head.parameters()}])
    scheduler = lr_scheduler.LambdaLR(optimizer, [lambda step: float(step >= 100), lambda step: 1.0])
    return setup(model, digits(), optimizer=optimizer, scheduler=scheduler, pretrained=["backbone"])


@healthy
def frozen_stem_still_listed_in_the_optimizer():
    model = resnet(1)
    model[0][0].requires_grad_(False)
    return setup(model, images(), optimizer=SGD(model.parameters(), 0.1, 0.9, weight_decay=5e-4))


@healthy
def resumed_midway_with_gradients_still_held():
    s = under(AdamW, lambda o: lr_scheduler.CosineAnnealingLR(o, 2000))
    train(s, 80)
    s.loss(next(iter(s.train_data))).backward()
    s.pretrained = True
    return s
