"""Healthy set-ups that resemble the respelled faults, or are unusual but right."""

import copy

import numpy as np
import torch
import torch.nn.functional as F
from respelled_parts import (
    attention_lm,
    bag,
    char_rnn,
    classify,
    conv_autoencoder,
    convnet,
    encoder_layer,
    factorizer,
    fitted_convnet,
    friedman,
    holdout,
    keyed,
    pixel_tokens,
    ratings,
    reader,
    row_transformer,
    sgd,
    waves,
    with_inputs,
    with_targets,
)
from setups import (
    VOCAB, Mapped, Net, Setup, cancer, diabetes, digits, healthy, images, jitter, masks, mlp, padded_text,
    reinit, rows, segmenter, setup, split, text, token_loss,
)  # fmt: skip
from sklearn import datasets
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, WeightedRandomSampler, get_worker_info


# The loss


@healthy
def log_of_a_softmax_into_nll():
    return keyed(convnet(), images(), lambda m, b: F.nll_loss(m(b["x"]).softmax(1).clamp_min(1e-9).log(), b["y"]))


@healthy
def cross_entropy_written_with_logsumexp():
    return setup(char_rnn(), text(), lambda out, y: (out.logsumexp(-1) - out.gather(-1, y[..., None])[..., 0]).mean())


@healthy
def dice_on_probabilities_plus_bce_on_logits():
    def loss(out, y):
        p = out.sigmoid()
        return F.binary_cross_entropy_with_logits(out, y) + 1 - (2 * (p * y).sum() + 1) / (p.sum() + y.sum() + 1)

    return setup(segmenter(1), masks(lambda x: (x > 0.5).float()), loss)


@healthy
def distillation_with_log_probabilities_on_both_sides():
    teacher = fitted_convnet().requires_grad_(False)

    def step(model, batch):
        student, soft = F.log_softmax(model(batch["x"][:, 0]) / 2, 1), F.log_softmax(teacher(batch["x"]) / 2, 1)
        return 4 * F.kl_div(student, soft, reduction="batchmean", log_target=True)

    return keyed(reader(), images(), step, lr=5e-3)


@healthy
def plus_minus_one_labels_into_a_soft_margin():
    data = with_targets(pixel_tokens(), lambda y: torch.where(y < 5, 1.0, -1.0)[:, None])
    return setup(bag(1), data, nn.SoftMarginLoss(), lr=5e-3)


@healthy
def multi_class_hinge_on_a_convnet():
    return setup(convnet(), images(), nn.MultiMarginLoss())


@healthy
def multi_hot_tags_into_weighted_bce():
    data = with_targets(images(), lambda y: torch.stack([y % 2 == 0, y > 4, y % 3 == 0, y < 8], 1).float())
    return setup(convnet(4), data, nn.BCEWithLogitsLoss(pos_weight=(1 - data[1].mean(0)) / data[1].mean(0)))


@healthy
def mixup_blends_examples_and_their_soft_labels():
    def step(model, batch):
        x, y = batch["x"], F.one_hot(batch["y"], 10).float()
        if model.training:
            share, other = 0.5 + 0.5 * torch.rand(()), torch.randperm(len(x))
            x, y = share * x + (1 - share) * x[other], share * y + (1 - share) * y[other]
        return F.cross_entropy(model(x), y)

    return keyed(convnet(), images(), step)


@healthy
def quantiles_broadcast_against_one_target_on_purpose():
    def pinball(out, y):
        levels, error = torch.tensor([0.1, 0.5, 0.9]), y - out
        return torch.maximum(levels * error, (levels - 1) * error).mean()

    return setup(mlp(10, 3), friedman(), pinball)


@healthy
def pairwise_ranking_compares_every_two_examples():
    def loss(out, y):
        return (F.softplus(out.T - out) * (y > y.T)).sum() / (y > y.T).sum()

    return setup(mlp(10, 1), friedman(), loss)


@healthy
def negative_cosine_similarity_to_a_class_vector():
    vectors = torch.randn(10, 16)
    data = with_targets(rows(), lambda y: vectors[y])
    return setup(reader(8, 16), data, lambda out, y: -F.cosine_similarity(out, y).mean())


@healthy
def poisson_counts_from_a_softplus():
    data = with_targets(friedman(), lambda y: torch.poisson((0.6 * y).exp()))
    return setup(mlp(10, 1, nn.Softplus()), data, nn.PoissonNLLLoss(log_input=False))


@healthy
def sigmoid_decoder_with_grey_levels_as_bce_targets():
    return keyed(conv_autoencoder(nn.Sigmoid()), images(1), lambda m, b: F.binary_cross_entropy(m(b["x"]), b["x"]))


@healthy
def tanh_decoder_for_images_between_minus_one_and_one():
    data = with_inputs(images(2), lambda x: x - 1)
    return keyed(conv_autoencoder(nn.Tanh()), data, lambda m, b: F.l1_loss(m(b["x"]), b["x"]))


@healthy
def void_border_ignored_as_255():
    data = masks(lambda x: F.pad((x[:, 0, 1:-1, 1:-1] * 2.99).long(), (1, 1, 1, 1), value=255))
    return setup(segmenter(3), data, nn.CrossEntropyLoss(ignore_index=255))


@healthy
def padding_removed_by_multiplying_with_a_mask():
    def step(model, batch):
        each = F.cross_entropy(model(batch["x"]).transpose(1, 2), batch["y"], reduction="none")
        return (each * (batch["y"] != 0)).sum() / (batch["y"] != 0).sum()

    return keyed(char_rnn(), padded_text(), step)


@healthy
def missing_targets_are_nan_and_indexed_away():
    data = with_targets(friedman(), lambda y: torch.cat([y, y.abs() - 0.8], 1))
    data = with_targets(data, lambda y: y.masked_fill(torch.rand(y.shape) < 0.2, torch.nan))
    return setup(mlp(10, 2), data, lambda out, y: F.mse_loss(out[~y.isnan()], y[~y.isnan()]))


@healthy
def ctc_with_time_first_log_probabilities():
    def loss(out, y):
        lengths = torch.ones(len(y), dtype=torch.long)
        return F.ctc_loss(out.log_softmax(-1).transpose(0, 1), y[:, None] + 1, 8 * lengths, lengths)

    model = Net(lambda m, x: m.fc(m.rnn(x)[0]), rnn=nn.GRU(8, 32, batch_first=True), fc=nn.Linear(32, 11))
    return setup(model, rows(), loss, lr=3e-3)


@healthy
def two_tasks_weighted_by_learned_uncertainty():
    def step(model, batch):
        digit, ink = model(batch["x"])
        losses = torch.stack([F.cross_entropy(digit, batch["y"]), F.mse_loss(ink, batch["x"].mean((1, 2)))])
        return (losses * (-model.log_variance).exp() + model.log_variance).sum()

    model = Net(lambda m, x: m.trunk(x).split([10, 8], 1), trunk=convnet(18), log_variance=nn.Parameter(torch.zeros(2)))
    return keyed(model, images(), step)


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
def diffusion_step_draws_its_own_noise_target():
    def step(model, batch):
        x = batch["x"]
        t, noise = torch.rand(len(x), 1), torch.randn_like(x)
        return F.mse_loss(model((1 - t).sqrt() * x + t.sqrt() * noise, t), noise)

    return keyed(Net(lambda m, x, t: m.net(torch.cat([x, t], 1)), net=mlp(65, 64, depth=1, act=nn.SiLU)),
                 digits(), step, lr=3e-3)  # fmt: skip


@healthy
def triplets_mined_from_safe_pairwise_distances():
    def loss(out, y):
        distance = ((out[:, None] - out[None]).square().sum(-1) + 1e-8).sqrt()
        same = y[:, None] == y
        valid = (same & ~torch.eye(len(y), dtype=torch.bool))[:, :, None] & ~same[:, None]
        return F.relu(distance[:, :, None] - distance[:, None] + 0.5)[valid].mean()

    return setup(convnet(16), images(), loss)


# The model


@healthy
def masked_language_model_sees_both_directions():
    def hide(x):
        chosen = torch.rand(x.shape) < 0.15
        return x.masked_fill(chosen, 1), x.masked_fill(~chosen, -100)

    x, _, vx, _ = text()
    return setup(char_rnn(bidirectional=True), (*hide(x), *hide(vx)), token_loss, lr=3e-3)


@healthy
def bidirectional_tagger_marks_word_endings():
    x, _, vx, _ = text()
    y, vy = (F.pad(t[:, 1:] == 32, (0, 1)).long() for t in (x, vx))
    return setup(char_rnn(2, cell=nn.LSTM, bidirectional=True), (x, y, vx, vy), token_loss, lr=3e-3)


@healthy
def spelling_corrector_whose_targets_mostly_equal_its_inputs():
    x, _, vx, _ = text()
    noisy, noisy_val = (torch.where(torch.rand(t.shape) < 0.2, torch.randint_like(t, 97, 123), t) for t in (x, vx))
    return setup(char_rnn(bidirectional=True), (noisy, x, noisy_val, vx), token_loss, lr=3e-3)


@healthy
def temporal_convolution_padded_on_the_left():
    net = nn.Sequential(nn.ConstantPad1d((2, 0), 0.0), nn.Conv1d(24, 32, 3), nn.ReLU(), nn.Conv1d(32, VOCAB, 1))
    model = Net(lambda m, x: m.net(m.embed(x).transpose(1, 2)), embed=nn.Embedding(VOCAB, 24), net=net)
    return keyed(model, text(), classify)


@healthy
def hand_written_attention_masked_with_minus_infinity():
    return setup(attention_lm(lambda s, lower: s.masked_fill(lower == 0, -torch.inf).softmax(-1)), text(), token_loss)


@healthy
def seq2seq_decoder_is_teacher_forced_on_shifted_targets():
    def run(m, source, target):
        state = m.encoder(m.embed(source))[1]
        return m.fc(m.decoder(m.embed(F.pad(target[:, :-1], (1, 0), value=2)), state)[0])

    model = Net(run, embed=nn.Embedding(VOCAB, 16), encoder=nn.GRU(16, 32, batch_first=True),
                decoder=nn.GRU(16, 32, batch_first=True), fc=nn.Linear(32, VOCAB))  # fmt: skip
    x = text()[0][:, :12]
    return keyed(model, holdout(x, x.flip(1)), lambda m, b: token_loss(m(b["x"], b["y"]), b["y"]), lr=3e-3)


@healthy
def batches_collated_time_first_for_a_default_lstm():
    def collate(items):
        return tuple(torch.stack(column, 1) for column in zip(*items))

    x, y, vx, vy = data = text()
    return setup(char_rnn(cell=nn.LSTM, batch_first=False), data, token_loss, lr=3e-3,
                 train_data=DataLoader(TensorDataset(x, y), 48, shuffle=True, collate_fn=collate),
                 val_data=DataLoader(TensorDataset(vx, vy), 48, collate_fn=collate))  # fmt: skip


@healthy
def packed_sequences_with_both_final_states_joined():
    def run(m, x):
        packed = nn.utils.rnn.pack_padded_sequence(m.embed(x), (x != 0).sum(1), True, enforce_sorted=False)
        return m.fc(m.rnn(packed)[1].transpose(0, 1).flatten(1))

    x, _, vx, _ = padded_text()
    y, vy = ((t == ord("e")).any(1).long() for t in (x, vx))
    model = Net(run, embed=nn.Embedding(VOCAB, 16, padding_idx=0), rnn=nn.GRU(16, 16, bidirectional=True),
                fc=nn.Linear(32, 2))  # fmt: skip
    return setup(model, (x, y, vx, vy), lr=3e-3)


@healthy
def graph_network_whose_rows_are_nodes_that_mix():
    x, y, *_ = data = digits()
    x, y = x[:300], y[:300]
    neighbours = torch.zeros(300, 300).scatter(1, torch.cdist(x, x).topk(5, largest=False).indices, 0.2)
    model = Net(lambda m, x, a: a @ m.second((a @ m.first(x)).relu()), first=nn.Linear(64, 32),
                second=nn.Linear(32, 10))  # fmt: skip
    graph = {"x": x, "edges": neighbours, "y": y, "known": torch.arange(300) < 200}

    def step(model, g):
        return F.cross_entropy(model(g["x"], g["edges"])[g["known"]], g["y"][g["known"]])

    return setup(model, data, step=step, train_data=[graph], val_data=None, lr=1e-2)


@healthy
def one_encoder_serves_both_sides_of_a_pair():
    def pair(x, y):
        other = torch.randperm(len(x))
        return torch.stack([x, x[other]], 1), (y > y[other]).float()[:, None]

    x, y, vx, vy = images()
    model = Net(lambda m, x: m.encoder(x[:, 0]) - m.encoder(x[:, 1]), encoder=convnet(1))
    model.encoder.fc = nn.Linear(256, 1, bias=False)
    return setup(model, (*pair(x, y), *pair(vx, vy)), nn.BCEWithLogitsLoss())


@healthy
def universal_transformer_applies_one_layer_three_times():
    return setup(row_transformer(Net(lambda m, x: m.layer(m.layer(m.layer(x))), layer=encoder_layer())), rows())


@healthy
def one_relu_and_one_dropout_module_used_throughout():
    relu, drop = nn.ReLU(inplace=True), nn.Dropout(0.2)
    layers = nn.Conv2d(1, 8, 3), relu, drop, nn.Conv2d(8, 16, 3), relu, drop, nn.Flatten(), nn.Linear(256, 10)
    return setup(nn.Sequential(*layers), images())


@healthy
def plain_list_is_only_a_view_of_registered_layers():
    model = Net(lambda m, x: m.fc(m.order[1](m.order[0](x).relu()).relu().flatten(1)), first=nn.Conv2d(1, 8, 3),
                second=nn.Conv2d(8, 16, 3), fc=nn.Linear(256, 10))  # fmt: skip
    model.order = [model.first, model.second]
    return setup(model, images())


@healthy
def stateless_modules_built_inside_forward():
    model = convnet(act=lambda x: nn.LeakyReLU(0.2, True)(x))
    return keyed(model, images(), lambda m, b: nn.CrossEntropyLoss()(m(b["x"]), b["y"]))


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


@healthy
def codes_rounded_with_a_straight_through_path():
    def run(m, x):
        z = m.encode(x)
        return m.decode(z + ((4 * z).round() / 4 - z).detach())

    model = Net(run, encode=nn.Conv2d(1, 8, 4, 2, 1), decode=nn.ConvTranspose2d(8, 1, 4, 2, 1))
    return keyed(model, images(), lambda m, b: F.mse_loss(m(b["x"]), b["x"]))


@healthy
def router_softmax_taken_over_the_top_two():
    def run(m, x):
        score, choice = m.router(x).topk(2)
        outputs = torch.cat([expert(x) for expert in m.experts], 1)
        return (score.softmax(-1) * outputs.gather(1, choice)).sum(1, keepdim=True)

    experts = nn.ModuleList(mlp(10, 1, depth=1) for _ in range(4))
    return setup(Net(run, router=nn.Linear(10, 4), experts=experts), friedman(), F.smooth_l1_loss)


@healthy
def attention_pooling_with_softmax_over_time():
    def run(m, x):
        h = m.rnn(x)[0]
        return m.fc((m.score(h).softmax(1) * h).sum(1))

    model = Net(run, rnn=nn.GRU(8, 32, batch_first=True), score=nn.Linear(32, 1), fc=nn.Linear(32, 10))
    return setup(model, rows(), lr=3e-3)


@healthy
def stochastic_depth_skips_blocks_while_training():
    def run(m, x):
        if not m.training:
            return x + m.ffn(x)
        return x if torch.rand(()) < 0.2 else x + m.ffn(x) / 0.8

    body = nn.Sequential(encoder_layer(), *(Net(run, ffn=mlp(32, 32, depth=1)) for _ in range(3)))
    return setup(row_transformer(body), rows())


@healthy
def checkpointed_encoder_recomputes_its_activations():
    body = Net(lambda m, x: checkpoint(m.layer, x, use_reentrant=False), layer=encoder_layer())
    return keyed(row_transformer(body), rows(), classify)


@healthy
def batch_norm_with_keras_eps_and_a_cumulative_average():
    norm = nn.BatchNorm1d(32, eps=1e-3, momentum=None)
    return setup(nn.Sequential(nn.EmbeddingBag(VOCAB, 32), norm, nn.ReLU(), nn.Linear(32, 10)), pixel_tokens())


@healthy
def instance_norm_keeps_no_running_statistics():
    model = nn.Sequential(nn.Conv2d(1, 8, 3), nn.InstanceNorm2d(8, affine=True), nn.PReLU(), nn.Flatten())
    return setup(model.append(nn.Linear(288, 10)), images())


@healthy
def lazy_head_materialized_before_the_optimizer():
    model, data = nn.Sequential(nn.Conv2d(1, 8, 3), nn.GELU(), nn.Flatten(), nn.LazyLinear(10)), images()
    model(data[0][:2])
    return setup(model, data)


@healthy
def spectral_norm_on_the_convolutions():
    model = convnet()
    for conv in model.conv1, model.conv2:
        nn.utils.parametrizations.spectral_norm(conv)
    return setup(model, images())


# Initialization


@healthy
def logistic_regression_from_all_zeros():
    model = reinit(nn.Linear(30, 1), nn.init.zeros_)
    return setup(model, cancer(), nn.BCEWithLogitsLoss(), optimizer=sgd(model))


@healthy
def zero_gate_on_a_random_residual_branch():
    block = Net(lambda m, x: x + m.gate.tanh() * m.ffn(x), gate=nn.Parameter(torch.zeros(1)), ffn=mlp(32, 32, depth=1))
    return setup(row_transformer(nn.Sequential(encoder_layer(), block)), rows())


@healthy
def layer_scale_of_one_millionth():
    blocks = [
        Net(lambda m, x: x + m.scale * m.ffn(m.norm(x)), scale=nn.Parameter(torch.full((32,), 1e-6)),
            norm=nn.LayerNorm(32), ffn=mlp(32, 32, depth=1, act=nn.GELU))
        for _ in range(3)
    ]  # fmt: skip
    return setup(row_transformer(nn.Sequential(encoder_layer(), *blocks)), rows())


@healthy
def relu_recurrence_starts_at_the_identity():
    model = reader(cell=lambda *a, **k: nn.RNN(*a, nonlinearity="relu", **k))
    nn.init.eye_(model.rnn.weight_hh_l0)
    nn.init.normal_(model.rnn.weight_ih_l0, std=0.01)
    nn.init.zeros_(model.rnn.bias_ih_l0)
    nn.init.zeros_(model.rnn.bias_hh_l0)
    return setup(model, rows())


@healthy
def twenty_orthogonal_tanh_layers():
    return setup(reinit(mlp(depth=20, act=nn.Tanh), nn.init.orthogonal_), digits(), lr=3e-4)


@healthy
def unigram_frequencies_in_the_output_bias():
    model, data = char_rnn(), text()
    counts = data[1].flatten().bincount(minlength=VOCAB) + 1
    model.fc.bias.data = (counts / counts.sum()).log()
    return setup(model, data, token_loss, lr=3e-3)


@healthy
def raw_targets_reached_by_rescaling_the_output():
    data = diabetes(raw_targets=True)
    mean, std = data[1].mean().item(), data[1].std().item()
    return setup(Net(lambda m, x: mean + std * m.net(x), net=mlp(10, 1)), data, nn.MSELoss())


@healthy
def cosine_head_with_a_learned_temperature():
    model = Net(lambda m, x: m.log_scale.exp() * F.normalize(m.trunk(x)) @ F.normalize(m.classes).T, trunk=convnet(64),
                classes=nn.Parameter(torch.randn(10, 64)), log_scale=nn.Parameter(torch.tensor(2.0)))  # fmt: skip
    return setup(model, images())


@healthy
def loaded_conv_backbone_with_a_new_two_class_head():
    model = convnet(2)
    model.load_state_dict({k: v for k, v in fitted_convnet().state_dict().items() if "fc" not in k}, strict=False)
    groups = [{"params": [*model.conv1.parameters(), *model.conv2.parameters()], "lr": 1e-5},
              {"params": model.fc.parameters()}]  # fmt: skip
    return setup(model, with_targets(images(), lambda y: y % 2), optimizer=torch.optim.AdamW(groups, 1e-3),
                 pretrained=["conv1", "conv2"])  # fmt: skip


# Data


@healthy
def byte_images_scaled_inside_the_model():
    model = Net(lambda m, x: m.net(x.float() / 127.5 - 1), net=convnet())
    return setup(model, with_inputs(images(255), lambda x: x.to(torch.uint8)))


@healthy
def raw_measurements_standardized_by_the_model():
    x, y = datasets.load_breast_cancer(return_X_y=True)
    data = split(x, y, standardize=False)
    model = Net(lambda m, x: m.net((x - m.mean) / m.std), net=mlp(30, 2))
    model.register_buffer("mean", data[0].mean(0))
    model.register_buffer("std", data[0].std(0))
    return setup(model, data)


@healthy
def missing_features_are_nan_and_imputed_by_the_model():
    data = with_inputs(friedman(), lambda x: x.masked_fill(torch.rand(x.shape) < 0.05, torch.nan))
    model = Net(lambda m, x: m.net(torch.cat([x.nan_to_num(), x.isnan().float()], 1)), net=mlp(20, 1))
    return setup(model, data, F.mse_loss)


@healthy
def next_value_is_close_to_the_last_input():
    w = waves()
    return setup(reader(1, 1), holdout(w[:, :-1], w[:, -1]), F.mse_loss, lr=3e-3)


@healthy
def few_distinct_categorical_rows_recur_in_both_splits():
    x = torch.randint(4, (1500, 3))
    y = torch.bernoulli((x[:, 0] - x[:, 1] + (x[:, 2] == 1)).float().sigmoid()).long()
    model = nn.Sequential(nn.Embedding(12, 8), nn.Flatten(), mlp(24, 2, depth=1))
    return setup(model, holdout(x + torch.tensor([0, 4, 8]), y))


@healthy
def sorted_table_read_through_a_shuffling_batch_sampler():
    x, y, *_ = data = rows()
    order = y.argsort()
    table = TensorDataset(x[order], y[order])
    sampler = torch.utils.data.BatchSampler(torch.utils.data.RandomSampler(table), 48, drop_last=True)
    return setup(reader(), data, train_data=DataLoader(table, batch_size=None, sampler=sampler), lr=3e-3)


@healthy
def minority_class_oversampled_with_replacement():
    x, y, *_ = data = with_targets(images(), lambda y: (y < 2).long())
    sampler = WeightedRandomSampler((1 / y.bincount())[y], len(y))
    return setup(convnet(2), data, train_data=DataLoader(TensorDataset(x, y), 64, sampler=sampler))


@healthy
def text_stream_sharded_between_workers():
    x, y, *_ = data = text()

    class Corpus(IterableDataset):
        def __iter__(self):
            worker = get_worker_info()
            part = slice(worker.id, None, worker.num_workers) if worker else slice(None)
            return zip(x[part], y[part])

    return setup(char_rnn(), data, token_loss, train_data=DataLoader(Corpus(), 32, num_workers=2))


@healthy
def numpy_generator_reseeded_in_each_worker():
    class Noisy(TensorDataset):
        rng = np.random.default_rng(0)

        def __getitem__(self, i):
            image, label = super().__getitem__(i)
            return image + 0.3 * torch.from_numpy(self.rng.standard_normal(image.shape, np.float32)), label

    def reseed(_):
        worker = get_worker_info()
        worker.dataset.rng = np.random.default_rng(worker.seed)

    x, y, *_ = data = images()
    return setup(convnet(), data, train_data=DataLoader(Noisy(x, y), 32, True, num_workers=2, worker_init_fn=reseed))


@healthy
def endless_stream_of_fresh_synthetic_batches():
    class Sums(IterableDataset):
        def __iter__(self):
            while True:
                x = torch.randn(48, 6, 1)
                yield x, x.sum(1) / 6**0.5

    model = reader(1, 1)
    return Setup(model, Sums(), None, torch.optim.Adam(model.parameters(), 3e-3), F.mse_loss)


@healthy
def validation_shuffled_and_training_randomly_erased():
    x, y, vx, vy = data = images(1)
    erased = Mapped(x, y, lambda v: v * (torch.rand(v.shape) > 0.15))
    return setup(convnet(), data, train_data=DataLoader(erased, 64, shuffle=True), lr=3e-3,
                 val_data=DataLoader(TensorDataset(vx, vy), 50, shuffle=True))  # fmt: skip


# The optimizer


@healthy
def sparse_embeddings_with_sparse_adam():
    model = factorizer()
    model.users.sparse = model.items.sparse = True
    return setup(model, ratings(), F.mse_loss, optimizer=torch.optim.SparseAdam(list(model.parameters()), 3e-2))


@healthy
def noam_schedule_on_a_base_rate_of_one():
    s = setup(row_transformer(), rows(), lr=1.0)
    s.scheduler = lr_scheduler.LambdaLR(s.optimizer, lambda n: 32**-0.5 * min((n + 1) ** -0.5, (n + 1) * 400**-1.5))
    return s


@healthy
def warmup_from_a_tiny_factor_chained_to_a_cosine():
    s = setup(convnet(), images(), lr=3e-3)
    stages = [lr_scheduler.LinearLR(s.optimizer, 1e-8, 1, 30), lr_scheduler.CosineAnnealingLR(s.optimizer, 2000)]
    s.scheduler = lr_scheduler.SequentialLR(s.optimizer, stages, [30])
    return s


@healthy
def one_cycle_sgd_with_weight_decay():
    model = convnet()
    optimizer = sgd(model, weight_decay=5e-4, nesterov=True)
    scheduler = lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=2000)
    return setup(model, images(), optimizer=optimizer, scheduler=scheduler)


@healthy
def char_lstm_with_plain_sgd_at_a_rate_of_two():
    model = char_rnn(cell=nn.LSTM)
    return setup(model, text(), token_loss, optimizer=torch.optim.SGD(model.parameters(), 2.0))


@healthy
def strong_decoupled_decay_on_the_matrices_only():
    model = row_transformer()
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": 0.5},
        {"params": [p for p in model.parameters() if p.ndim <= 1], "weight_decay": 0.0},
    ]
    return setup(model, rows(), optimizer=torch.optim.AdamW(groups, 1e-3, betas=(0.9, 0.95)))


@healthy
def bfloat16_autocast_over_float32_weights():
    def step(model, batch):
        with torch.autocast("cpu", torch.bfloat16):
            return classify(model, batch)

    return keyed(bag(), pixel_tokens(), step, lr=5e-3)


@healthy
def double_precision_forecaster_with_adagrad():
    w, model = waves().double(), reader(1, 4, nn.LSTM).double()
    optimizer = torch.optim.Adagrad(model.parameters(), 0.05)
    return setup(model, holdout(w[:, :-4], w[:, -4:, 0]), nn.HuberLoss(), optimizer=optimizer)
