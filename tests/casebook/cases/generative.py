"""Healthy generative objectives: the target is the input, fresh noise or another network's verdict."""

import math

import torch
import torch.nn.functional as F
from registry import healthy
from setups import Net, digits, images, jitter, keyed, mlp, setup, trained_mlp, unlabelled
from torch import nn


@healthy
def autoencoder_whose_target_is_its_input():
    x, _, vx, _ = digits()
    return setup(nn.Sequential(mlp(64, 8, depth=1), mlp(8, 64, depth=1)), (x, x, vx, vx), nn.MSELoss())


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
def variational_autoencoder_samples_while_training():
    def run(m, x):
        mean, log_var = m.encoder(x).chunk(2, 1)
        z = mean + torch.randn_like(mean) * (log_var / 2).exp() if m.training else mean
        return m.decoder(z), (mean**2 + log_var.exp() - 1 - log_var).sum() / 2

    def step(model, batch):
        logits, kl = model(batch["x"])
        return (F.binary_cross_entropy_with_logits(logits, batch["x"], reduction="sum") + kl) / len(logits)

    return keyed(Net(run, encoder=mlp(64, 12, depth=1), decoder=mlp(6, 64, depth=1)), digits(1), step)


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
def perceptual_loss_through_a_frozen_outside_network():
    judge = trained_mlp()[:-1].requires_grad_(False)
    x, _, vx, _ = digits()
    return setup(mlp(64, 64), (x, x, vx, vx), lambda out, y: F.l1_loss(out, y) + F.mse_loss(judge(out), judge(y)))


@healthy
def diffusion_predicts_fresh_noise():
    def step(model, x):
        t = torch.rand(len(x), 1)
        noise = torch.randn_like(x)
        return F.mse_loss(model((t * math.pi / 2).cos() * x + (t * math.pi / 2).sin() * noise, t), noise)

    model = Net(
        lambda m, x, t: m.out(F.silu(m.embed(x) + m.time(t))),
        embed=nn.Linear(64, 96),
        time=mlp(1, 96, depth=1, act=nn.SiLU),
        out=mlp(96, 64, depth=1, act=nn.SiLU),
    )
    nn.init.zeros_(model.out[-1].weight)
    return unlabelled(model, step)


@healthy
def diffusion_step_draws_its_own_noise_target():
    def step(model, batch):
        x = batch["x"]
        t = torch.rand(len(x), 1)
        noise = torch.randn_like(x)
        return F.mse_loss(model((1 - t).sqrt() * x + t.sqrt() * noise, t), noise)

    return keyed(
        Net(lambda m, x, t: m.net(torch.cat([x, t], 1)), net=mlp(65, 64, depth=1, act=nn.SiLU)), digits(), step, lr=3e-3
    )


@healthy
def coupling_flow_starts_as_the_identity():
    def run(m, x):
        log_det = 0
        for layer in m.layers:
            kept, moved = x.chunk(2, 1)
            shift, log_scale = layer(kept).chunk(2, 1)
            x = torch.cat([moved * log_scale.tanh().exp() + shift, kept], 1)
            log_det = log_det + log_scale.tanh().sum(1)
        return x.square().sum(1) / 2 - log_det

    model = Net(run, layers=nn.ModuleList(mlp(32, 64, depth=1) for _ in range(2)))
    for layer in model.layers:
        nn.init.zeros_(layer[-1].weight)
        nn.init.zeros_(layer[-1].bias)
    return unlabelled(model, lambda m, x: m(jitter(x)).mean())


@healthy
def critic_with_a_gradient_penalty():
    def step(model, x):
        fake = torch.randn_like(x)
        between = torch.lerp(x, fake, torch.rand(len(x), 1)).requires_grad_()
        (slope,) = torch.autograd.grad(model(between).sum(), between, create_graph=True)
        return model(fake).mean() - model(x).mean() + 10 * (slope.norm(dim=1) - 1).square().mean()

    return unlabelled(mlp(64, 1, act=nn.SiLU), step)


@healthy
def masked_convolution_models_pixels_in_order():
    x, _, vx, _ = ((t > 0.5).float() for t in images(1))
    mask = (torch.arange(25) < 12).view(5, 5)
    model = Net(
        lambda m, x: m.head(F.conv2d(x, m.conv.weight * mask, m.conv.bias, padding=2).relu()),
        conv=nn.Conv2d(1, 16, 5),
        head=nn.Conv2d(16, 1, 1),
    )
    return setup(model, (x, x, vx, vx), nn.BCEWithLogitsLoss())
