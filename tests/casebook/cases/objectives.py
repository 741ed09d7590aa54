"""Healthy objectives with no fixed label for each example: views, pairs, rewards and equations."""

import copy

import torch
import torch.nn.functional as F
from registry import healthy
from setups import Endless, Net, convnet, digits, images, jitter, keyed, mlp, setup, stepped, trained_mlp, unlabelled
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

# Two views of one example


@healthy
def in_batch_negatives():
    def step(model, batch):
        a, b = (F.normalize(model(jitter(batch[0])), dim=1) for _ in range(2))
        return F.cross_entropy(a @ b.T / 0.1, torch.arange(len(a)))

    return setup(mlp(64, 32), digits(), step=step)


@healthy
def two_towers_with_a_learned_temperature():
    def run(m, x):
        return m.log_scale.exp() * F.normalize(m.top(x[:, :32])) @ F.normalize(m.bottom(x[:, 32:])).T

    def step(model, x):
        scores = model(x)
        match = torch.arange(len(x))
        return (F.cross_entropy(scores, match) + F.cross_entropy(scores.T, match)) / 2

    return unlabelled(Net(run, top=mlp(32, 32), bottom=mlp(32, 32), log_scale=nn.Parameter(torch.tensor(2.66))), step)


@healthy
def simsiam_stops_one_gradient():
    def step(model, x):
        p, a = model(jitter(x))
        q, b = model(jitter(x))
        return -(F.cosine_similarity(p, b.detach()) + F.cosine_similarity(q, a.detach())).mean() / 2

    def run(m, x):
        z = m.encode(x)
        return m.predict(z), z

    model = Net(
        run,
        encode=mlp(64, 32, nn.BatchNorm1d(32, affine=False)),
        predict=mlp(32, 32, depth=1),
    )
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
    model = Net(
        lambda m, x: m.predict(m.online(x)),
        online=online,
        predict=mlp(32, 32, depth=1),
        target=copy.deepcopy(online).requires_grad_(False),
    )
    return setup(model, digits(), step=step)


@healthy
def barlow_twins_correlates_across_the_batch():
    def step(model, x):
        a, b = ((z - z.mean(0)) / z.std(0) for z in (model(jitter(x)), model(jitter(x))))
        error = (a.T @ b / len(x) - torch.eye(16)).square()
        return error.trace() + 0.05 * (error.sum() - error.trace())

    return unlabelled(mlp(64, 16), step)


@healthy
def frozen_teacher_copy_runs_under_no_grad():
    def step(model, batch):
        with torch.no_grad():
            target = model.teacher(batch["x"])
        out = model(jitter(batch["x"]) if model.training else batch["x"])
        return F.cross_entropy(out, batch["y"]) + 0.1 * F.mse_loss(out.softmax(1), target.softmax(1))

    student = convnet()
    model = Net(lambda m, x: m.student(x), student=student, teacher=copy.deepcopy(student).requires_grad_(False))
    return keyed(model, images(), step)


# Pairs, triplets and episodes


@healthy
def reward_model_scores_chosen_above_rejected():
    def step(model, batch):
        chosen = model(batch["chosen"])
        rejected = model(batch["rejected"])
        return F.margin_ranking_loss(chosen, rejected, torch.ones_like(chosen), margin=1.0)

    x, y, *_ = digits()
    pairs = [{"chosen": a, "rejected": b} for a, b in zip(x[y > 4], x[y <= 4])]
    return stepped(mlp(64, 1), DataLoader(pairs, 64, shuffle=True), step)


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
def triplets_mined_from_the_batch():
    def loss(z, y):
        distance = torch.cdist(z, z).detach()
        same = y[:, None] == y
        positive = (distance * same).argmax(1)
        negative = distance.masked_fill(same, torch.inf).argmin(1)
        return F.triplet_margin_loss(z, z[positive], z[negative], margin=0.2)

    return setup(Net(lambda m, x: F.normalize(m.net(x)), net=mlp(64, 16)), digits(), loss)


@healthy
def episodes_classify_queries_by_support_means():
    data = digits()
    x, y, *_ = data
    pools = [x[y == c] for c in range(10)]
    episodes = [torch.stack([pools[c][torch.randperm(100)[:6]] for c in torch.randperm(10)[:5]]) for _ in range(30)]

    def step(model, episode):
        h = model(episode)
        scores = -torch.cdist(h[:, 3:].flatten(0, 1), h[:, :3].mean(1)).square()
        return F.cross_entropy(scores, torch.arange(5).repeat_interleave(3))

    return setup(mlp(64, 16), data, train_data=episodes, val_data=None, step=step)


# Rewards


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
    model = mlp(64, 2)
    action = torch.randint(2, y.shape)
    target = copy.deepcopy(model).requires_grad_(False)
    replay = TensorDataset(x, action, 2.0 * (action == y % 2) - 1, x.roll(-1, 0))
    return stepped(model, DataLoader(replay, 64, shuffle=True), step)


# Steps that change their inputs, or take gradients themselves


@healthy
def mixup_inside_the_step():
    def step(model, batch):
        x, y = batch
        share = torch.distributions.Beta(0.4, 0.4).sample()
        other = torch.randperm(len(x))
        out = model(share * x + (1 - share) * x[other])
        return share * F.cross_entropy(out, y) + (1 - share) * F.cross_entropy(out, y[other])

    return setup(mlp(), digits(), step=step)


@healthy
def adversarial_examples_made_inside_the_step():
    def step(model, batch):
        x = batch[0].clone().requires_grad_()
        with torch.enable_grad():
            (grad,) = torch.autograd.grad(F.cross_entropy(model(x), batch[1]), x)
        return F.cross_entropy(model(batch[0] + 0.1 * grad.sign()), batch[1])

    return setup(mlp(), digits(), step=step)


@healthy
def inner_gradient_step_inside_the_loss():
    def step(model, batch):
        x, qx = batch[0].chunk(2)
        y, qy = batch[1].chunk(2)
        weights = dict(model.named_parameters())
        with torch.enable_grad():
            grads = torch.autograd.grad(F.cross_entropy(model(x), y), list(weights.values()), create_graph=True)
        fast = {name: w - 0.1 * g for (name, w), g in zip(weights.items(), grads)}
        return F.cross_entropy(torch.func.functional_call(model, fast, qx), qy)

    return setup(mlp(), digits(), step=step)


@healthy
def physics_loss_on_input_gradients():
    def step(model, t):
        t = t.clone().requires_grad_()
        u = model(t)
        (slope,) = torch.autograd.grad(u.sum(), t, create_graph=True)
        return (slope + u).square().mean() + (model(torch.zeros(1, 1)) - 1).square().mean()

    return stepped(mlp(1, 1, act=nn.Tanh), Endless(lambda: 2 * torch.rand(64, 1)), step)
