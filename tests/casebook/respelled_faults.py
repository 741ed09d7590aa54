"""Each fault of faults.py in another spelling and on another model, then related faults."""

import random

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
    VOCAB, Mapped, Net, cancer, digits, fault, images, masks, mlp, padded_text, reinit, rows,
    segmenter, setup, text, token_loss,
)  # fmt: skip
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, IterableDataset, Subset, SubsetRandomSampler, TensorDataset

UNREGISTERED = r"regist|not (a|among|in).*(parameter|module)|Module(List|Dict)"
MIXING = (
    r"other (example|sample|row|sequence)|across (the )?(batch|example|sample)"
    r"|batch.*(mix|independ|axis|dim|first)|mix.*(batch|example|sample)"
)
FUTURE = r"causal|future|later (token|position|step)"
RATE = r"learning.rate|\blr\b"
LOG_PROBS = r"log.?(prob|softmax|space)"
TOO_LARGE = r"init(ial)?.loss|explod|too large"
INPUT_SCALE = r"(input|feature|column).*(scale|normal|standard|range)|(scale|normal|standard).*(input|feature)"
BLIND = r"(ignor|independ|depend|unused).*input|input.*(ignor|unused|no effect)"


# Other spellings: what the loss is given


@fault(r"softmax|probabilit")
def char_gru_normalizes_its_scores_by_hand():
    model = char_rnn(finish=lambda s: s.exp() / s.exp().sum(-1, keepdim=True))
    return keyed(model, text(), lambda m, b: F.cross_entropy(m(b["x"]).transpose(1, 2), b["y"]))


@fault(r"sigmoid|probabilit")
def mask_probabilities_reused_for_the_logit_loss():
    def step(model, batch):
        return F.binary_cross_entropy_with_logits(model(batch["x"]).sigmoid(), batch["y"])

    return keyed(segmenter(1), masks(lambda x: (x > 0.5).float()), step)


@fault(LOG_PROBS)
def convnet_step_takes_nll_of_a_softmax():
    return keyed(convnet(), images(), lambda m, b: F.nll_loss(F.softmax(m(b["x"]), dim=1), b["y"]))


@fault(LOG_PROBS)
def char_lstm_lost_its_log_softmax():
    return setup(char_rnn(cell=nn.LSTM), text(), lambda out, y: F.nll_loss(out.reshape(-1, VOCAB), y.reshape(-1)))


@fault(MIXING + r"|softmax.*(axis|dim)")
def implicit_log_softmax_axis_on_sequences():
    model = char_rnn(finish=F.log_softmax)  # with three axes the implicit choice is 0
    return setup(model, text(), lambda out, y: F.nll_loss(out.flatten(0, 1), y.flatten()))


@fault(r"broadcast|shape")
def flat_dot_products_minus_a_column_of_ratings():
    data = with_targets(ratings(), lambda y: y[:, None])
    return keyed(factorizer(), data, lambda m, b: ((m(b["x"]) - b["y"]) ** 2).mean(), lr=1e-2)


@fault(r"relu|negative|activation")
def layer_loop_also_rectifies_the_class_scores():
    def run(m, x):
        x = m.rnn(x)[0][:, -1]
        for layer in m.layers:
            x = F.relu(layer(x))
        return x

    layers = nn.ModuleList([nn.Linear(32, 32), nn.Linear(32, 10)])
    return setup(Net(run, rnn=nn.GRU(8, 32, batch_first=True), layers=layers), rows())


@fault(r"(one|single|1) (class|logit|output|channel)|size.(1|one)")
def one_channel_masks_into_cross_entropy():
    return keyed(segmenter(1), masks(lambda x: (x > 0.5).float()), classify)


@fault(r"target|label")
def plus_minus_one_labels_into_bce():
    data = with_targets(pixel_tokens(), lambda y: torch.where(y < 5, 1.0, -1.0))
    return keyed(bag(1), data, lambda m, b: F.binary_cross_entropy_with_logits(m(b["x"]).squeeze(1), b["y"]))


@fault(LOG_PROBS)
def distillation_softens_both_sides_with_softmax():
    teacher = fitted_convnet().requires_grad_(False)

    def step(model, batch):
        soft = F.softmax(teacher(batch["x"]) / 2, 1)
        return 4 * F.kl_div(F.softmax(model(batch["x"][:, 0]) / 2, 1), soft, reduction="batchmean")

    return keyed(reader(), images(), step)


@fault(r"ignor")
def tagger_ignores_tag_zero_which_is_a_real_tag():
    x, _, vx, _ = text()
    tags = torch.zeros(VOCAB, dtype=torch.long)  # 0 other, 1 consonant, 2 vowel; nothing is padded
    tags[97:123] = 1
    tags[list(b"aeiou")] = 2
    return keyed(char_rnn(3), (x, tags[x], vx, tags[vx]), lambda m, b: token_loss(m(b["x"]), b["y"], 0))


@fault(r"range|bound|sigmoid|reach")
def sigmoid_decoder_for_standardized_images():
    return keyed(conv_autoencoder(), images(), lambda m, b: F.mse_loss(torch.sigmoid(m(b["x"])), b["x"]))


# Other spellings: the model and its gradients


@fault(UNREGISTERED)
def task_heads_in_a_plain_dict():
    def step(model, batch):
        out = model(batch["x"])
        return F.cross_entropy(out["digit"], batch["y"]) + F.cross_entropy(out["parity"], batch["y"] % 2)

    def run(m, x):
        h = m.trunk(x).relu()
        return {name: head(h) for name, head in m.heads.items()}

    heads = {"digit": nn.Linear(32, 10), "parity": nn.Linear(32, 2)}
    return keyed(Net(run, trunk=convnet(32), heads=heads), images(), step)


@fault(UNREGISTERED + r"|(creat|built|construct).*forward")
def embedding_table_made_anew_on_every_call():
    model = Net(lambda m, x: m.tagger(nn.Embedding(VOCAB, 8)(x)), tagger=reader(8, VOCAB))
    return setup(model, with_targets(text(), lambda y: y[:, -1]))


@fault(r"gradient|detach")
def recurrent_states_rewrapped_in_a_new_tensor():
    def run(m, x):
        return m.fc(torch.tensor([states[-1].tolist() for states in m.rnn(x)[0]]))

    return keyed(Net(run, rnn=nn.LSTM(8, 32, batch_first=True), fc=nn.Linear(32, 10)), rows(), classify)


@fault(MIXING)
def multihead_attention_on_conv_patches_attends_over_the_batch():
    def run(m, x):
        h = m.patches(x).flatten(2).transpose(1, 2)
        return m.fc((h + m.attention(h, h, h)[0]).relu().flatten(1))

    parts = dict(patches=nn.Conv2d(1, 16, 2, 2), attention=nn.MultiheadAttention(16, 2), fc=nn.Linear(256, 10))
    return keyed(Net(run, **parts), images(), classify)


@fault(MIXING)
def cell_loop_runs_down_the_batch_axis():
    def run(m, x):
        h, states = None, []
        for item in m.embed(x):
            h = m.cell(item, h)
            states.append(h)
        return m.fc(torch.stack(states))

    model = Net(run, embed=nn.Embedding(VOCAB, 16), cell=nn.GRUCell(16, 32), fc=nn.Linear(32, VOCAB))
    return setup(model, text(), token_loss)


@fault(MIXING)
def attention_heads_split_by_a_view_with_heads_first():
    def attend(m, x):
        q, k, v = (part.reshape(4, len(x), 8, 8) for part in m.qkv(x).chunk(3, -1))
        return x + m.out(F.scaled_dot_product_attention(q, k, v).permute(1, 2, 0, 3).flatten(2))

    return setup(row_transformer(Net(attend, qkv=nn.Linear(32, 96), out=nn.Linear(32, 32))), rows())


@fault(FUTURE)
def temporal_convolution_padded_on_both_sides():
    def run(m, x):
        return m.net(m.embed(x).transpose(1, 2))

    net = nn.Sequential(nn.Conv1d(24, 32, 3, padding=1), nn.ReLU(), nn.Conv1d(32, VOCAB, 1))
    return keyed(Net(run, embed=nn.Embedding(VOCAB, 24), net=net), text(), classify)


@fault(FUTURE)
def masked_fill_hides_the_past_instead_of_the_future():
    return setup(attention_lm(lambda s, lower: s.masked_fill(lower == 1, -1e9).softmax(-1)), text(), token_loss)


@fault(r"dropout|random|determin")
def attention_dropout_not_tied_to_the_mode():
    def attend(m, x):
        q, k, v = m.qkv(x).unflatten(-1, (3, 4, 8)).permute(2, 0, 3, 1, 4)
        return x + F.scaled_dot_product_attention(q, k, v, dropout_p=0.3).transpose(1, 2).flatten(2)

    return keyed(row_transformer(Net(attend, qkv=nn.Linear(32, 96))), rows(), classify)


@fault(r"dropout|" + BLIND)
def channel_dropout_given_a_keep_rate():
    def run(m, x):
        for conv in m.convs:
            x = F.dropout2d(conv(x).relu(), 0.95, m.training)
        return m.fc(x.flatten(1))

    convs = nn.ModuleList([nn.Conv2d(1, 16, 3), nn.Conv2d(16, 16, 3)])
    return setup(Net(run, convs=convs, fc=nn.Linear(256, 10)), images())


@fault(r"momentum|running")
def functional_batch_norm_updates_copies_of_its_statistics():
    def norm(m, x):
        return F.batch_norm(x, m.running_mean.clone(), m.running_var.clone(), m.weight, m.bias, m.training)

    layer = Net(norm, weight=nn.Parameter(torch.ones(32)), bias=nn.Parameter(torch.zeros(32)))
    layer.register_buffer("running_mean", torch.zeros(32))
    layer.register_buffer("running_var", torch.ones(32))
    return setup(nn.Sequential(nn.EmbeddingBag(VOCAB, 32), layer, nn.ReLU(), nn.Linear(32, 10)), pixel_tokens())


@fault(r"\beps")
def layer_norm_shape_given_as_two_arguments():
    return setup(row_transformer(nn.Sequential(encoder_layer(), nn.LayerNorm(32, 8))), rows())  # eps is 8


@fault(r"linear|slope|identity|affine")
def inplace_flag_lands_in_the_functional_slope():
    return keyed(convnet(act=lambda x: F.leaky_relu(x, True)), images(), classify)


@fault(r"(one|single|1) (feature|element|value|pixel)|size.(1|one)|constant|" + BLIND)
def group_norm_per_channel_on_a_one_pixel_map():
    model = nn.Sequential(
        nn.Conv2d(1, 8, 3), nn.ReLU(), nn.Conv2d(8, 24, 6), nn.GroupNorm(24, 24), nn.GELU(),
        nn.Flatten(), nn.Linear(24, 10),
    )  # fmt: skip
    return setup(model, images())


@fault(r"size.(1|one)|gradient")
def router_softmax_taken_after_top_one():
    def run(m, x):
        score, choice = m.router(x).topk(1)
        outputs = torch.stack([expert(x) for expert in m.experts], 1)
        return score.softmax(-1) * outputs[torch.arange(len(x)), choice[:, 0]]

    experts = nn.ModuleList(mlp(10, 1, depth=1) for _ in range(3))
    return setup(Net(run, router=nn.Linear(10, 3), experts=experts), friedman(), F.smooth_l1_loss)


@fault(r"gradient.*(nan|finite)|(nan|finite).*gradient")
def where_hides_the_root_of_a_negative_only_going_forward():
    return keyed(convnet(act=lambda x: torch.where(x > 0, (x + 0.1).sqrt(), 0.0)), images(), classify)


@fault(r"same|shar|repeat")
def encoder_layers_cloned_without_deepcopy():
    def run(m, x):
        for layer in m.layers:
            x = layer(x)
        return x

    layer = encoder_layer()
    return setup(row_transformer(Net(run, layers=nn.ModuleList([layer for _ in range(3)]))), rows())


# Other spellings: initialization


@fault(r"zero|symmetr|identical")
def hand_written_rnn_made_of_torch_zeros():
    def run(m, x):
        h = x.new_zeros(len(x), 32)
        for row in x.unbind(1):
            h = torch.tanh(row @ m.w_in + h @ m.w_state)
        return h @ m.w_out + m.bias

    shapes = dict(w_in=(8, 32), w_state=(32, 32), w_out=(32, 10), bias=(10,))
    return setup(Net(run, **{name: nn.Parameter(torch.zeros(shape)) for name, shape in shapes.items()}), rows())


@fault(r"symmetr|identical|constant|same")
def all_latent_factors_filled_with_one_value():
    model = factorizer()
    for p in model.parameters():
        p.data.fill_(0.1)
    return setup(model, ratings(), F.mse_loss, lr=1e-2)


@fault(TOO_LARGE)
def functional_filters_drawn_from_unscaled_randn():
    def run(m, x):
        return F.linear(F.conv2d(F.conv2d(x, m.w1).relu(), m.w2).relu().flatten(1), m.w3)

    shapes = dict(w1=(8, 1, 3, 3), w2=(16, 8, 3, 3), w3=(10, 256))
    model = Net(run, **{name: nn.Parameter(torch.randn(shape)) for name, shape in shapes.items()})
    return keyed(model, images(), classify)


@fault(TOO_LARGE)
def next_item_scores_are_dot_products_of_default_embeddings():
    def run(m, x):
        return m.norm(m.rnn(m.embed(x))[0]) @ m.embed.weight.T

    model = Net(run, embed=nn.Embedding(VOCAB, 48), rnn=nn.GRU(48, 48, batch_first=True), norm=nn.LayerNorm(48))
    return setup(model, text(), token_loss)


def conv_tower(depth, act):
    def run(m, x):
        for conv in m.convs:
            x = act(conv(x))
        return m.fc(x.flatten(1))

    convs = nn.ModuleList(nn.Conv2d(8 if i else 1, 8, 3, padding=1) for i in range(depth))
    return Net(run, convs=convs, fc=nn.Linear(512, 10))


@fault(r"vanish|shrink|saturat")
def nine_convolutions_with_functional_sigmoids():
    model = conv_tower(9, torch.sigmoid)
    return setup(model, images(), optimizer=sgd(model))


@fault(r"vanish|shrink|too small")
def deep_conv_tower_at_a_std_of_one_hundredth():
    model = reinit(conv_tower(10, F.relu), lambda w: nn.init.normal_(w, std=0.01))
    return keyed(model, images(), classify, optimizer=sgd(model))


@fault(r"explod|grow")
def relu_recurrence_explodes_behind_a_cosine_head():
    def run(m, x):
        return 5 * F.normalize(m.rnn(x)[0][:, -1]) @ F.normalize(m.classes).T

    rnn = nn.RNN(2, 32, nonlinearity="relu", batch_first=True)
    nn.init.normal_(rnn.weight_hh_l0, std=0.5)
    return setup(Net(run, rnn=rnn, classes=nn.Parameter(torch.randn(10, 32))), digits(shape=(32, 2)))


@fault(r"dead|inactive|never (fire|activ)")
def detector_prior_bias_applied_to_every_convolution():
    model = convnet()
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.constant_(layer.bias, -4.6)
    return keyed(model, images(), classify)


@fault(r"zero|gradient")
def residual_gate_and_its_branch_both_start_at_zero():
    block = Net(lambda m, x: x + m.gate.tanh() * m.ffn(x), gate=nn.Parameter(torch.zeros(1)), ffn=mlp(32, 32, depth=1))
    reinit(block.ffn[-1], nn.init.zeros_)
    return setup(row_transformer(nn.Sequential(encoder_layer(), block)), rows())


@fault(r"pretrained|loaded")
def whole_checkpoint_dict_loaded_in_place_of_its_weights():
    model = convnet()
    model.load_state_dict({"epoch": 5, "state_dict": fitted_convnet().state_dict()}, strict=False)
    return keyed(model, images(), classify, lr=1e-4, pretrained=True)


@fault(r"target|bias|prior")
def forecaster_predicts_raw_air_pressure():
    w = waves()
    return keyed(reader(1, 1, nn.LSTM), holdout(w[:, :-1], 1013 + 8 * w[:, -1]),
                 lambda m, b: F.l1_loss(m(b["x"]), b["y"]))  # fmt: skip


@fault(r"bias|prior|imbalan")
def keypoint_heatmap_starts_at_one_half_everywhere():
    def spot(x):
        x = x.flatten(1)
        return F.one_hot(x.argmax(1), 64).float().view(-1, 1, 8, 8)

    return keyed(segmenter(1), masks(spot), lambda m, b: F.binary_cross_entropy(m(b["x"]).sigmoid(), b["y"]))


# Other spellings: data


@fault(INPUT_SCALE + r"|input.*large|saturat")
def sixteen_bit_samples_fed_to_an_lstm():
    data = with_inputs(rows(), lambda x: (x * 8000).to(torch.int16))
    return keyed(reader(cell=nn.LSTM), data, lambda m, b: F.cross_entropy(m(b["x"].float()), b["y"]))


@fault(INPUT_SCALE + r"|input.*(small|tiny)")
def unit_pixels_normalized_with_byte_statistics():
    return keyed(convnet(), with_inputs(images(1), lambda x: (x - 123.7) / 58.4), classify)


@fault(r"\bval")
def validation_transform_forgets_to_divide_by_255():
    x, y, vx, vy = data = images(255)
    train_data = DataLoader(Mapped(x, y, lambda v: v / 255), 32, shuffle=True)
    return setup(convnet(), data, train_data=train_data, val_data=DataLoader(Mapped(vx, vy, torch.clone), 32))


@fault(r"(input|data|batch|example|sample).*(\binf|finite)|(\binf|finite).*(input|data|example|sample)")
def log_of_a_few_zero_readings():
    x, y, vx, vy = with_inputs(rows(), torch.exp)
    x[[311, 1207], 3, 4] = 0.0
    return keyed(row_transformer(), (x.log(), y, vx.log(), vy), classify)


@fault(r"shuffl|sorted|order")
def class_folders_concatenated_and_read_in_turn():
    x, y, *_ = data = images()
    folders = torch.utils.data.ConcatDataset([TensorDataset(x[y == c], y[y == c]) for c in range(10)])
    model = convnet()
    return setup(model, data, train_data=DataLoader(folders, 32), optimizer=sgd(model))


@fault(r"signal|unrelated|shuffled|random|pair|align")
def collate_sorts_the_sequences_but_not_their_labels():
    def collate(items):
        x, y = torch.utils.data.default_collate(items)
        return x[x.sum((1, 2)).argsort(descending=True)], y

    x, y, *_ = data = rows()
    return setup(reader(), data, train_data=DataLoader(TensorDataset(x, y), 64, shuffle=True, collate_fn=collate))


@fault(r"overlap|leak|also.*train|in both")
def split_indices_come_from_two_separate_permutations():
    x, y, *_ = data = pixel_tokens()
    everything = TensorDataset(x, y)
    training, validation = np.random.default_rng(0).permutation(len(x)), np.random.default_rng(1).permutation(len(x))
    return setup(bag(), data, train_data=DataLoader(Subset(everything, training[:1100]), 64, shuffle=True),
                 val_data=DataLoader(Subset(everything, validation[1100:]), 64))  # fmt: skip


@fault(r"leak|(feature|column|input).*(target|label)|(target|label).*(feature|column|input)")
def forecast_window_includes_the_value_to_forecast():
    w = waves()
    return setup(reader(1, 1), holdout(w, w[:, -1]), F.mse_loss)


@fault(r"shift|leak|(equal|same|cop).*input")
def char_lstm_step_scores_each_token_against_itself():
    return keyed(char_rnn(cell=nn.LSTM), text(), lambda m, b: token_loss(m(b["x"][:, :-1]), b["x"][:, :-1]))


@fault(r"shift")
def collator_and_model_both_shift_the_labels():
    def run(m, ids, labels):
        return {"loss": F.cross_entropy(m.lm(ids)[:, :-1].transpose(1, 2), labels[:, 1:])}

    return keyed(Net(run, lm=char_rnn()), text(), lambda m, b: m(b["x"], b["y"])["loss"])


@fault(r"\bpad")
def pad_id_is_one_but_the_loss_ignores_zero():
    data = tuple(t.masked_fill(t == 0, 1) for t in padded_text())
    return keyed(char_rnn(), data, lambda m, b: token_loss(m(b["x"]), b["y"], ignore_index=0))


@fault(r"ignor|mask|255")
def void_label_painted_over_every_pixel():
    def label(x):
        classes = (x[:, 0] * 2.99).long()
        return classes.masked_fill(classes >= 0, 255)

    return keyed(segmenter(3), masks(label), lambda m, b: F.cross_entropy(m(b["x"]), b["y"], ignore_index=255))


def seed_every_worker_alike(worker):
    random.seed(42)


@fault(r"worker")
def worker_init_gives_every_worker_one_seed():
    def augment(image):
        return image + torch.tensor([random.gauss(0, 0.3) for _ in range(64)]).view_as(image)

    x, y, *_ = data = images()
    loader = DataLoader(Mapped(x, y, augment), 32, True, num_workers=2, worker_init_fn=seed_every_worker_alike)
    return setup(convnet(), data, train_data=loader)


@fault(r"worker|duplicat|repeat|shard")
def text_stream_batches_itself_and_is_not_sharded():
    x, y, *_ = data = text()

    class Corpus(IterableDataset):
        def __iter__(self):
            for start in range(0, len(x), 32):
                yield {"x": x[start : start + 32], "y": y[start : start + 32]}

    loader = DataLoader(Corpus(), batch_size=None, num_workers=2)
    return keyed(char_rnn(), data, lambda m, b: token_loss(m(b["x"]), b["y"]), train_data=loader)


@fault(r"(one|single|same|only|constant).*(class|label|target)|(label|target).*(constant|same|all)")
def argmax_of_a_label_column_that_is_not_one_hot():
    data = with_targets(rows(), lambda y: y[:, None])
    return keyed(reader(), data, lambda m, b: F.cross_entropy(m(b["x"]), b["y"].argmax(1)))


@fault(r"sampler|duplicat|repeat|distinct")
def subset_sampler_given_a_mask_in_place_of_indices():
    x, y, *_ = data = images()
    chosen = (torch.rand(len(x)) < 0.8).int().tolist()
    return setup(convnet(), data, train_data=DataLoader(TensorDataset(x, y), 32, sampler=SubsetRandomSampler(chosen)))


@fault(r"\bval.*(random|augment|chang|differ|determin)|(random|augment).*\bval")
def both_splits_share_a_collate_that_drops_tokens():
    def collate(items):
        x, y = torch.utils.data.default_collate(items)
        return x.masked_fill(torch.rand(x.shape) < 0.25, 0), y

    x, y, vx, vy = data = pixel_tokens()
    return setup(bag(), data, train_data=DataLoader(TensorDataset(x, y), 64, shuffle=True, collate_fn=collate),
                 val_data=DataLoader(TensorDataset(vx, vy), 64, collate_fn=collate))  # fmt: skip


# Other spellings: the optimizer


@fault(r"optimi[sz]")
def decay_groups_by_name_miss_the_recurrent_weights():
    model = char_rnn()
    groups = [
        {"params": [p for n, p in model.named_parameters() if n.endswith(".weight")], "weight_decay": 0.01},
        {"params": [p for n, p in model.named_parameters() if n.endswith(".bias")], "weight_decay": 0.0},
    ]
    return setup(model, text(), token_loss, optimizer=torch.optim.AdamW(groups, 2e-3))


@fault(r"optimi[sz]")
def embeddings_resized_after_the_optimizer():
    model = bag()
    optimizer = torch.optim.RMSprop(model.parameters(), 1e-3)
    model[0].weight = nn.Parameter(torch.cat([model[0].weight.data, torch.randn(4, 32)]))
    model[0].num_embeddings += 4
    return keyed(model, pixel_tokens(), classify, optimizer=optimizer)


@fault(r"optimi[sz]")
def new_fold_rebuilds_the_model_and_keeps_the_optimizer():
    optimizer = sgd(convnet())
    return keyed(convnet(), images(), classify, optimizer=optimizer)


@fault(RATE)
def warmup_written_with_floor_division():
    s = setup(reader(), rows())
    s.scheduler = lr_scheduler.LambdaLR(s.optimizer, lambda step: min(step, 999) // 1000)
    return s


@fault(RATE + r"|update")
def noam_schedule_on_top_of_a_small_base_rate():
    s = setup(row_transformer(), rows(), lr=1e-4)
    s.scheduler = lr_scheduler.LambdaLR(s.optimizer, lambda n: 32**-0.5 * min((n + 1) ** -0.5, (n + 1) * 400**-1.5))
    return s


@fault(RATE + r"|diverg")
def momentum_sgd_diverges_on_a_conv_autoencoder():
    model = conv_autoencoder()
    return keyed(model, images(), lambda m, b: F.mse_loss(m(b["x"]), b["x"]), optimizer=sgd(model, 3.0))


@fault(r"\beps|float16|fp16|half")
def rmsprop_on_a_half_precision_embedding_model():
    model = bag().half()
    optimizer = torch.optim.RMSprop(model.parameters(), 1e-3)
    return setup(model, pixel_tokens(), lambda out, y: F.cross_entropy(out.float(), y), optimizer=optimizer)


@fault(r"bfloat16|bf16|round|precision")
def bfloat16_factors_too_coarse_for_their_steps():
    model = factorizer(0.5).bfloat16()
    optimizer = torch.optim.Adam(model.parameters(), 1e-4)
    return setup(model, ratings(), lambda out, y: F.mse_loss(out.float(), y), optimizer=optimizer)


# Related faults: the loss


@fault(r"\bsign|negat|maximi|ascen|wrong (way|direction)")
def hand_written_log_likelihood_lacks_its_minus():
    return setup(convnet(), images(), lambda out, y: out.log_softmax(1).gather(1, y[:, None]).mean())


@fault(r"\bsign|negat|maximi|ascen|wrong (way|direction)")
def dice_score_minimized_as_if_it_were_a_loss():
    def dice(out, y):
        p = out.sigmoid()
        return (2 * (p * y).sum() + 1) / (p.sum() + y.sum() + 1)

    return setup(segmenter(1), masks(lambda x: (x > 0.5).float()), dice)


@fault(r"class.*(axis|dim)|(axis|dim).*class|transpos|permut")
def class_axis_last_when_length_equals_vocabulary():
    data = tuple(t % 32 for t in text())
    return setup(char_rnn(32), data, nn.CrossEntropyLoss())


@fault(r"reshap|view|permut|class.*(axis|dim)|align|scrambl")
def channel_first_scores_flattened_without_permuting():
    data = masks(lambda x: (x[:, 0] * 2.99).long())
    return setup(segmenter(3), data, lambda out, y: F.cross_entropy(out.reshape(-1, 3), y.reshape(-1)))


@fault(r"gradient|detach|\bitem")
def second_loss_added_as_a_python_number():
    def step(model, batch):
        h = model(batch["x"]).relu()
        rebuilt = F.mse_loss(model.decoder(h), batch["x"].flatten(1))
        return F.cross_entropy(model.classifier(h), batch["y"]) + rebuilt.item()

    model = Net(lambda m, x: m.trunk(x), trunk=convnet(32), classifier=nn.Linear(32, 10), decoder=nn.Linear(32, 64))
    return keyed(model, images(), step)


@fault(r"dominat|swamp|penalt|regulari|init(ial)?.loss|weight.decay")
def weight_penalty_added_without_a_coefficient():
    return keyed(reader(), rows(), lambda m, b: classify(m, b) + sum(p.abs().sum() for p in m.parameters()))


@fault(r"multi.?(label|hot)|sum to|target")
def multi_hot_tags_into_softmax_cross_entropy():
    data = with_targets(images(), lambda y: torch.stack([y % 2 == 0, y > 4, y % 3 == 0, y < 8], 1).float())
    return setup(convnet(4), data)


@fault(r"swap|order|argument|target")
def logits_and_targets_swapped_in_functional_bce():
    return setup(mlp(30, 1), cancer(), lambda out, y: F.binary_cross_entropy_with_logits(y, out))


# Related faults: the model and its signal


@fault(FUTURE + r"|bidirection")
def bidirectional_lstm_as_a_next_token_model():
    return setup(char_rnn(cell=nn.LSTM, bidirectional=True), text(), token_loss)


@fault(FUTURE + r"|softmax.*(axis|dim)")
def causal_scores_normalized_over_the_queries():
    return setup(attention_lm(lambda s, lower: s.masked_fill(lower == 0, -torch.inf).softmax(1)), text(), token_loss)


@fault(BLIND + r"|(first|one|single) (step|position|row)")
def classifier_reads_the_first_recurrent_step():
    model = Net(lambda m, x: m.fc(m.rnn(x)[0][:, 0]), rnn=nn.GRU(8, 32, batch_first=True), fc=nn.Linear(32, 10))
    return setup(model, rows())


@fault(BLIND + r"|gradient")
def item_tower_looks_up_the_user_column():
    model = Net(lambda m, x: m.top(torch.cat([m.users(x[:, 0]), m.items(x[:, 0])], 1))[:, 0],
                users=nn.Embedding(60, 8), items=nn.Embedding(60, 8), top=mlp(16, 1, depth=1))  # fmt: skip
    return setup(model, ratings(), F.mse_loss)


@fault(r"linear|activation|affine")
def activation_results_are_thrown_away():
    def run(m, x):
        for layer in m.hidden:
            x = layer(x)
            F.relu(x)
        return m.out(x)

    hidden = nn.ModuleList([nn.Linear(10, 48), nn.Linear(48, 48)])
    return setup(Net(run, hidden=hidden, out=nn.Linear(48, 1)), friedman(), F.mse_loss)


@fault(r"\beval|train(ing)?.mode|running")
def step_validates_first_and_stays_in_eval_mode():
    def step(model, batch):
        model.eval()
        return classify(model, batch)

    model = nn.Sequential(convnet(32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.3), nn.Linear(32, 10))
    return keyed(model, images(), step)


@fault(r"frozen|freez|requires_grad|gradient")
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


@fault(r"pretrained|loaded")
def weight_init_applied_over_the_loaded_backbone():
    model = Net(lambda m, x: m.head(m.backbone(x).relu()), backbone=fitted_convnet(), head=nn.Linear(10, 2))
    reinit(model, nn.init.xavier_uniform_)
    model.backbone.requires_grad_(False)
    return setup(model, with_targets(images(), lambda y: y % 2), pretrained=["backbone"])


@fault(r"gradient|differentia|round")
def codes_rounded_without_a_straight_through_path():
    model = Net(lambda m, x: m.decode((4 * m.encode(x)).round() / 4), encode=nn.Conv2d(1, 8, 4, 2, 1),
                decode=nn.ConvTranspose2d(8, 1, 4, 2, 1))  # fmt: skip
    return keyed(model, images(), lambda m, b: F.mse_loss(m(b["x"]), b["x"]))


@fault(r"saturat|too large|vanish")
def lstm_weights_drawn_between_zero_and_one():
    model = reader(cell=nn.LSTM)
    for p in model.rnn.parameters():
        nn.init.uniform_(p)
    return setup(model, rows())


# Related faults: data


@fault(r"(target|label).*(nan|finite)|(nan|finite).*(target|label)")
def a_few_ratings_are_missing():
    data = ratings()
    data[1][[700, 1500, 2100]] = torch.nan
    return setup(factorizer(), data, F.mse_loss, lr=1e-2)


@fault(INPUT_SCALE + r"|(input|feature|column).*large")
def one_timestamp_column_among_standardized_features():
    data = with_inputs(friedman(), lambda x: torch.cat([x, 1.7e9 + 3e7 * torch.rand(len(x), 1)], 1))
    return setup(mlp(11, 1), data, F.huber_loss)


@fault(r"\bval.*(label|class|target)|(label|class|target).*\bval")
def label_encoder_fitted_again_on_validation():
    x, y, vx, vy = images()
    first_seen = list(dict.fromkeys(vy.tolist()))
    return setup(convnet(), (x, y, vx, torch.tensor([first_seen.index(c) for c in vy.tolist()])))


@fault(r"\bval.*(class|label|distribution)|(class|label).*(\bval|never|missing|absent)")
def sorted_table_cut_in_two_without_shuffling():
    x, y, *_ = rows()
    order = y.argsort(stable=True)
    return setup(reader(), holdout(x[order], y[order]))


@fault(r"in.?place|chang|mutat|drift|between (read|epoch|pass)")
def transform_rescales_the_stored_images_in_place():
    x, y, vx, vy = images(16)
    loader = DataLoader(Mapped(x, y, lambda v: v.div_(16)), 64, shuffle=True)
    return setup(convnet(), (x, y, vx / 16, vy), train_data=loader)


@fault(r"duplicat|repeat|identical|distinct|same (example|input|sample|row)")
def dataset_hands_out_one_reused_buffer():
    x, y, *_ = data = rows()
    return setup(reader(), data, train_data=DataLoader(Mapped(x, y, torch.empty(8, 8).copy_), 64, shuffle=True))


# Related faults: the optimizer


@fault(r"schedul")
def scheduler_drives_a_discarded_optimizer():
    model = convnet()
    scheduler = lr_scheduler.CosineAnnealingLR(torch.optim.Adam(model.parameters()), 500)
    return setup(model, images(), optimizer=sgd(model), scheduler=scheduler)


@fault(r"decay")
def momentum_value_lands_in_weight_decay():
    model = reader()
    return setup(model, rows(), optimizer=torch.optim.Adam(model.parameters(), 1e-3, weight_decay=0.9))


@fault(RATE + r"|schedul")
def step_decay_of_a_tenth_applied_on_every_batch():
    s = setup(row_transformer(), rows())
    s.scheduler = lr_scheduler.ExponentialLR(s.optimizer, 0.1)
    return s


@fault(RATE + r"|update")
def adadelta_given_the_usual_adam_rate():
    model = bag()
    return setup(model, pixel_tokens(), optimizer=torch.optim.Adadelta(model.parameters(), 1e-4))
