"""Further silent faults: other models, other spellings, and relatives of each kind."""

import copy
import itertools
import math
import random

import torch
import torch.nn.functional as F
from setups import (
    CONTEXT, VOCAB, Mapped, Net, cancer, characters, cnn, diabetes, digits, fault, gpt, images, masks, mlp,
    padded_text, reinit, resnet, rows, segmenter, setup, split, text, token_loss, train, trained_mlp,
)  # fmt: skip
from sklearn import datasets
from torch import nn
from torch.optim import SGD, AdamW, RMSprop, lr_scheduler
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

UNREGISTERED = r"regist|not (a|among|in).*(parameter|module)|Module(List|Dict)"
MIXING = r"other (example|sample|row)|across (the )?(batch|example|sample)|batch.*(mix|independ|axis|dim)|mix"
FUTURE = r"causal|future|later (token|position|step)"
RATE = r"learning.rate|\blr\b|\brate\b|schedul"
CUT = r"gradient|detach|graph"
SHAPE = r"broadcast|shape"
LAYOUT = r"axis|\bdim|layout|permut|transpos|reshap|align|order"
SIGN = r"\bsign\b|maximi|negat|wrong (way|direction)|reward|opposite|worse"
REACH = r"range|bound|reach|negative"
LOADED = r"pretrained|loaded|overwrit"
ORDER = r"shuffl|sorted|order"
UNRELATED = r"signal|unrelated|shuffled|random|pair|align"
OVERLAP = r"overlap|leak|also.*train|in both|duplicat"
LEAK = r"leak|(feature|column|channel|input).*(target|label)|(target|label).*(feature|column|channel|input)"
REPEAT = r"duplicat|repeat|distinct|same (example|batch)|identical"
BAD_GRADIENT = r"gradient.*(nan|finite)|(nan|finite).*gradient"
VAL = r"\bval"


def wine(standardize=True):
    return split(*datasets.load_wine(return_X_y=True), standardize)


def reader(mix, **parts):
    """A next-character model whose context comes from `mix(m, embeddings)`."""
    return Net(lambda m, x: m.head(mix(m, m.embed(x))), embed=nn.Embedding(VOCAB, 32), head=nn.Linear(32, VOCAB),
               **parts)  # fmt: skip


def headed(run, **parts):
    """A digit classifier with a `body` of 96 features and a `head`."""
    return Net(run, body=mlp(64, 96, nn.ReLU(), depth=1), head=nn.Linear(96, 10), **parts)


def with_targets(data, change):
    x, y, vx, vy = data
    return x, change(y), vx, change(vy)


# Loss


@fault(r"softmax|probabilit")
def ensemble_averages_probabilities_into_cross_entropy():
    return setup(Net(lambda m, x: (m.a(x).softmax(1) + m.b(x).softmax(1)) / 2, a=mlp(13, 3), b=mlp(13, 3)), wine())


@fault(r"softmax|probabilit")
def softmax2d_before_a_pixel_cross_entropy():
    return setup(segmenter(3).append(nn.Softmax2d()), masks(lambda x: (x[:, 0] * 2.99).long()))


@fault(r"sigmoid|probabilit")
def sigmoid_in_the_model_and_again_in_the_loss():
    return setup(mlp(30, 1, nn.Sigmoid()), cancer(), lambda out, y: F.binary_cross_entropy(out.sigmoid(), y))


@fault(r"log.?(prob|softmax)|raw|normali[sz]|unbounded")
def raw_scores_gathered_as_if_log_probabilities():
    return setup(mlp(), digits(), lambda out, y: -out.gather(1, y[:, None]).mean())


@fault(r"log.?(prob|softmax)|log_target|target.*(negative|probabilit)")
def kl_told_that_plain_probabilities_are_logarithms():
    data = with_targets(digits(), lambda y: F.one_hot(y) * 0.9 + 0.01)
    return setup(mlp(64, 10, nn.LogSoftmax(1)), data, nn.KLDivLoss(reduction="batchmean", log_target=True))


@fault(r"\bexp|log_input|twice|softplus|positive|log.rate")
def poisson_loss_exponentiates_a_softplus_rate():
    data = with_targets(diabetes(), lambda y: torch.poisson((y - 1.5).exp()))
    return setup(mlp(10, 1, nn.Softplus()), data, nn.PoissonNLLLoss())


@fault(SHAPE)
def flat_predictions_against_a_column_in_huber():
    return setup(mlp(10, 1, nn.Flatten(0)), diabetes(), nn.HuberLoss())


@fault(SHAPE)
def dice_broadcasts_masks_without_a_channel_axis():
    def loss(out, y):
        p = out.sigmoid()
        return 1 - 2 * (p * y).mean() / (p.mean() + y.mean())

    return setup(segmenter(1), masks(lambda x: (x[:, 0] > 0.5).float()), loss)


@fault(SHAPE)
def example_weights_broadcast_against_a_column_of_losses():
    def loss(out, y):
        return (F.binary_cross_entropy_with_logits(out, y, reduction="none") * (2 - y[:, 0])).mean()

    return setup(mlp(30, 1), cancer(), loss)


@fault(LAYOUT)
def one_hot_tokens_scored_along_the_time_axis():
    return setup(gpt(), text(), lambda out, y: F.cross_entropy(out, F.one_hot(y, VOCAB).float()))


@fault(LAYOUT + "|" + MIXING)
def time_first_scores_flattened_against_batch_first_targets():
    model = reader(lambda m, h: m.rnn(h.transpose(0, 1))[0], rnn=nn.GRU(32, 32))
    return setup(model, text(), token_loss)


@fault(r"target|label")
def diagnoses_coded_one_and_two():
    return setup(mlp(30, 1), with_targets(cancer(), lambda y: y + 1), nn.BCEWithLogitsLoss())


@fault(r"target|label")
def smoothing_added_without_dividing_by_the_class_count():
    return setup(mlp(), with_targets(digits(), lambda y: F.one_hot(y) * 0.9 + 0.1))


@fault(REACH + "|relu")
def functional_relu_on_a_signed_regression():
    return setup(Net(lambda m, x: m.net(x).relu(), net=mlp(10, 1)), diabetes(), nn.SmoothL1Loss())


@fault(REACH + r"|temperature|scale|norm")
def cosine_classifier_without_a_scale():
    model = headed(lambda m, x: F.normalize(m.body(x)) @ F.normalize(m.head.weight).T)
    model.head.bias = None
    return setup(model, digits())


@fault(r"ignor|mask|never|class 0")
def padding_mask_drops_the_first_real_class():
    return setup(mlp(13, 3), wine(), lambda out, y: F.cross_entropy(out[y > 0], y[y > 0]))


@fault(r"\bpad")
def left_padding_with_the_last_id_is_scored():
    def pad(t):
        return torch.where(torch.arange(CONTEXT) < 16 + torch.arange(len(t))[:, None] % 12, VOCAB - 1, t)

    return setup(gpt(), tuple(map(pad, text())), token_loss)


@fault(r"\bpad|mask")
def padding_mask_applied_to_an_already_averaged_loss():
    return setup(gpt(), padded_text(), lambda out, y: (token_loss(out, y) * (y != 0)).sum() / (y != 0).sum())


@fault(SIGN)
def cosine_similarity_minimized():
    x, _, vx, _ = digits()
    return setup(mlp(64, 64), (x, x, vx, vx), lambda out, y: F.cosine_similarity(out, y).mean())


@fault(SIGN)
def second_task_subtracted_from_the_total():
    def loss(out, y):
        return F.cross_entropy(out[:, :10], y) - F.binary_cross_entropy_with_logits(out[:, 10], (y % 2).float())

    return setup(mlp(64, 11), digits(), loss)


@fault(SIGN + r"|unbounded|minimum|squar|absolute")
def residuals_averaged_without_a_square():
    return setup(mlp(10, 1), diabetes(), lambda out, y: (out - y).mean())


@fault(r"negative|minimum|one.sided|class|target|label")
def binary_log_loss_lacks_its_term_for_negatives():
    return setup(mlp(30, 1), cancer(), lambda out, y: -(y * F.logsigmoid(out)).mean())


@fault(CUT)
def losses_combined_through_a_new_tensor():
    def loss(out, y):
        parts = [F.cross_entropy(out, y).item(), F.multi_margin_loss(out, y).item()]
        return torch.tensor(parts, requires_grad=True).sum()

    return setup(mlp(), digits(), loss)


@fault(CUT + r"|argmax|threshold")
def overlap_term_computed_on_thresholded_masks():
    def loss(out, y):
        p = (out > 0).float()
        return 1 - (p * y).sum() / (p + y - p * y).sum() + 1e-4 * out.square().mean()

    return setup(segmenter(1), masks(lambda x: (x > 0.5).float()), loss)


# Model


@fault(UNREGISTERED)
def kernel_branches_kept_in_a_tuple():
    model = Net(lambda m, x: m.head(torch.cat([c(x).relu().amax(2) for c in m.convs], 1)),
                convs=tuple(nn.Conv1d(8, 16, k) for k in (2, 3, 4)), head=nn.Linear(48, 10))  # fmt: skip
    return setup(model, rows())


@fault(UNREGISTERED)
def temperature_is_a_bare_tensor():
    return setup(Net(lambda m, x: m.net(x) * m.t.exp(), net=mlp(), t=torch.zeros((), requires_grad=True)), digits())


@fault(UNREGISTERED + r"|(creat|built|construct).*(forward|call)")
def embedding_constructed_on_every_call():
    return setup(Net(lambda m, x: m.net(nn.Embedding(VOCAB, 32)(x)), net=mlp(32, VOCAB)), text(), token_loss)


@fault(r"dropout|random|determin")
def dropout_module_constructed_in_forward():
    return setup(headed(lambda m, x: m.head(nn.Dropout(0.4)(m.body(x)))), digits())


@fault(r"same|shar|repeat|unused|never (used|called|run)|no gradient")
def closures_all_capture_the_last_layer():
    def run(m, x):
        steps = []
        for layer in m.layers:
            steps.append(lambda h: layer(h).relu())  # noqa: B023
        for apply in steps:
            x = apply(x)
        return m.head(x)

    return setup(Net(run, layers=nn.ModuleList(nn.Linear(64, 64) for _ in range(3)), head=nn.Linear(64, 10)), digits())


@fault(CUT)
def recurrent_states_collected_through_dot_data():
    return setup(reader(lambda m, h: m.rnn(h)[0].data, rnn=nn.LSTM(32, 32, batch_first=True)), text(), token_loss)


@fault(CUT)
def router_chooses_by_argmax_alone():
    def run(m, x):
        return torch.stack([e(x) for e in m.experts], 1)[torch.arange(len(x)), m.router(x).argmax(1)]

    return setup(Net(run, router=nn.Linear(64, 2), experts=nn.ModuleList([mlp(), mlp()])), digits())


@fault(CUT + "|checkpoint")
def reentrant_checkpoint_on_inputs_that_need_no_gradient():
    from torch.utils.checkpoint import checkpoint

    return setup(headed(lambda m, x: m.head(checkpoint(m.body, x, use_reentrant=True))), digits())


@fault(MIXING)
def channel_gate_pooled_over_the_batch_too():
    def run(m, x):
        h = m.conv(x).relu()
        return m.head((h * m.gate(h.mean((0, 2, 3))).sigmoid()[:, None, None]).flatten(1))

    return setup(Net(run, conv=nn.Conv2d(1, 8, 3), gate=nn.Linear(8, 8), head=nn.Linear(288, 10)), images())


@fault(MIXING)
def branches_concatenated_along_the_batch_then_viewed():
    model = Net(lambda m, x: m.head(torch.cat([m.a(x), m.b(x)]).relu().view(len(x), -1)),
                a=nn.Linear(64, 32), b=nn.Linear(64, 32), head=nn.Linear(64, 10))  # fmt: skip
    return setup(model, digits())


@fault(MIXING)
def feature_rows_fed_to_a_gru_as_one_unbatched_sequence():
    return setup(headed(lambda m, x: m.head(m.rnn(m.body(x))[0]), rnn=nn.GRU(96, 96, batch_first=True)), digits())


@fault(FUTURE)
def sequence_mean_added_to_every_position():
    model = reader(lambda m, h: m.rnn(h + h.mean(1, keepdim=True))[0], rnn=nn.GRU(32, 32, batch_first=True))
    return setup(model, text(), token_loss)


@fault(FUTURE)
def future_weights_zeroed_after_the_softmax():
    return setup(gpt(lambda q, k, v: (q @ k.mT / 12**0.5).softmax(-1).tril() @ v), text(), token_loss)


@fault(FUTURE + r"|softmax.*(axis|dim)")
def masked_attention_normalized_over_queries():
    def attend(q, k, v):
        return (q @ k.mT / 12**0.5 + torch.full((CONTEXT, CONTEXT), -math.inf).triu(1)).softmax(-2) @ v

    return setup(gpt(attend), text(), token_loss)


@fault(FUTURE)
def masked_fill_result_discarded():
    def attend(q, k, v):
        scores = q @ k.mT / 12**0.5
        scores.masked_fill(torch.ones(CONTEXT, CONTEXT).triu(1).bool(), -math.inf)
        return scores.softmax(-1) @ v

    return setup(gpt(attend), text(), token_loss)


@fault(FUTURE)
def causal_convolution_trimmed_at_the_wrong_end():
    model = reader(lambda m, h: m.conv(h.mT)[..., 2:].mT.relu(), conv=nn.Conv1d(32, 32, 3, padding=2))
    return setup(model, text(), token_loss)


@fault(r"(ignor|independ|depend|unused).*input|input.*(ignor|unused|no effect)|constant")
def class_token_read_from_a_causal_encoder():
    def run(m, x):
        return m.head(m.rnn(torch.cat([m.token.expand(len(x), 1, 8), x], 1))[0][:, 0])

    model = Net(run, token=nn.Parameter(torch.randn(8)), rnn=nn.GRU(8, 32, batch_first=True), head=nn.Linear(32, 10))
    return setup(model, rows())


@fault(r"linear|affine|activation")
def convolutions_and_average_pools_with_no_activation():
    layers = nn.Conv2d(1, 16, 3), nn.Conv2d(16, 16, 3), nn.AvgPool2d(2), nn.Flatten(), nn.Linear(64, 64)
    return setup(nn.Sequential(*layers, nn.Dropout(0.1), nn.Linear(64, 10)), images())


@fault(r"(one|single|1) (feature|element|value|channel)|size.(1|one)|(ignor|independ|depend).*input|constant")
def group_norm_with_one_value_in_each_group():
    return setup(nn.Sequential(nn.Linear(64, 32), nn.GroupNorm(32, 32), nn.GELU(), nn.Linear(32, 10)), digits())


@fault(r"eval|mode")
def batch_norm_mode_inverted_by_an_override_of_train():
    class Stuck(nn.BatchNorm2d):
        def train(self, mode=True):
            return super().train(not mode)

    return setup(cnn(Stuck).train(), images())


@fault(r"dropout|random|determin|eval")
def dropout_tests_the_train_method_instead_of_the_flag():
    return setup(headed(lambda m, x: m.head(F.dropout(m.body(x), 0.3, bool(m.train)))), digits())


@fault(LOADED)
def weights_loaded_into_a_temporary_state_dict():
    model = mlp()
    model.state_dict().update(trained_mlp().state_dict())
    return setup(model, digits(), pretrained=True)


@fault(LOADED)
def wrapper_applies_xavier_to_its_loaded_backbone():
    model = Net(lambda m, x: m.head(m.backbone(x)), backbone=trained_mlp()[:-1], head=nn.Linear(96, 10))
    return setup(reinit(model, nn.init.xavier_uniform_), digits(), pretrained=["backbone"])


# Signal


@fault(r"symmetr|identical|constant|same")
def one_filter_copied_to_every_channel():
    model = cnn(lambda c: nn.Identity())
    for layer in model[0], model[3]:
        layer.weight.data = layer.weight.data[:1, :1].expand_as(layer.weight).clone()
        nn.init.zeros_(layer.bias)
    nn.init.zeros_(model[-1].weight)
    return setup(model, images())


@fault(r"zero|dead|gradient")
def every_norm_scale_zeroed_in_a_plain_network():
    model = cnn()
    for norm in model[1], model[4]:
        nn.init.zeros_(norm.weight)
    return setup(model, images())


@fault(r"explod|grow|too large|init(ial)?.loss")
def residual_sums_double_without_any_norm():
    blocks = [Net(lambda m, x: x + m.f(x), f=mlp(64, 64, depth=1)) for _ in range(16)]
    return setup(reinit(nn.Sequential(*blocks, nn.Linear(64, 10)), nn.init.kaiming_normal_), digits())


@fault(r"vanish|shrink|too small")
def transformer_sized_std_in_a_deep_silu_stack():
    return setup(reinit(mlp(depth=10, act=nn.SiLU), lambda w: nn.init.normal_(w, std=0.02)), digits())


@fault(r"saturat|too large|positive|init")
def positive_uniform_weights_saturate_sigmoids():
    model = mlp(act=nn.Sigmoid)
    reinit(model[:-1], nn.init.uniform_)
    return setup(model, digits(1))


@fault(r"saturat|one.hot|attention|entropy")
def attention_scores_multiplied_by_the_width():
    return setup(gpt(lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=144.0)),
                 text(), token_loss)  # fmt: skip


@fault(r"dead|inactive|never (fire|activ)")
def negative_filters_on_positive_pixels():
    model = cnn(lambda c: nn.Identity())
    reinit(model[0], lambda w: nn.init.uniform_(w, -0.3, 0.0))
    return setup(model, images(1))


@fault(BAD_GRADIENT)
def root_penalty_on_features_zeroed_by_dropout():
    def step(model, batch):
        h = F.dropout(model.body(batch[0]), 0.2, model.training)
        return F.cross_entropy(model.head(h), batch[1]) + 0.01 * h.abs().sqrt().mean()

    return setup(Net(None, body=mlp(64, 96, nn.Tanh()), head=nn.Linear(96, 10)), digits(), step=step)


@fault(BAD_GRADIENT)
def arc_cosine_clamped_to_exactly_one():
    def loss(out, y):
        return F.cross_entropy(out, y) + 0.1 * (out / out.abs().amax(1, keepdim=True)).clamp(-1, 1).acos().mean()

    return setup(mlp(), digits(), loss)


# Data


@fault(r"\binf|finite")
def logarithm_of_a_column_with_a_few_zeros():
    x, y, vx, vy = cancer()
    x[[170, 401], 6] = -math.inf
    return setup(mlp(30, 1), (x, y, vx, vy), nn.BCEWithLogitsLoss())


@fault(r"nan|finite")
def blank_image_scaled_by_its_own_maximum():
    x, y, *_ = data = images(16)
    x[900] = 0
    scaled = Mapped(x, y, lambda v: v / v.max())
    return setup(cnn(), (x, y, data[2] / 16, data[3]), train_data=DataLoader(scaled, 64, shuffle=True))


@fault(r"scale|normali[sz]|standardi[sz]")
def wine_measurements_in_their_own_units():
    return setup(mlp(13, 3), wine(standardize=False))


@fault(r"scale|normali[sz]|standardi[sz]|mean|offset|cent")
def byte_statistics_applied_to_unit_pixels():
    x, y, vx, vy = digits(1)
    return setup(mlp(), ((x - 123.7) / 58.4, y, (vx - 123.7) / 58.4, vy))


@fault(OVERLAP)
def splits_drawn_by_two_separate_permutations():
    x, y, *_ = digits()
    a, b = torch.randperm(len(x))[:1100], torch.randperm(len(x))[1100:]
    return setup(mlp(), (x[a], y[a], x[b], y[b]))


@fault(OVERLAP)
def noisy_copies_made_before_the_split():
    x, y, *_ = digits()
    x, y = x[:500].repeat(3, 1), y[:500].repeat(3)
    return setup(mlp(), split(x + 0.01 * torch.randn_like(x), y, standardize=False))


@fault(VAL)
def validation_images_are_transposed():
    x, y, vx, vy = images()
    return setup(cnn(), (x, y, vx.mT.contiguous(), vy))


@fault(VAL)
def validation_diagnoses_are_inverted():
    x, y, vx, vy = cancer()
    return setup(mlp(30, 1), (x, y, vx, 1 - vy), nn.BCEWithLogitsLoss())


@fault(VAL)
def validation_text_has_its_own_vocabulary():
    x, y, vx, vy = text()
    ids = torch.randperm(VOCAB)
    return setup(gpt(), (x, y, ids[vx], ids[vy]), token_loss)


@fault(VAL + r"|class")
def two_classes_occur_only_in_validation():
    x, y, vx, vy = digits()
    return setup(mlp(), (x[y < 8], y[y < 8], vx, vy))


@fault(LEAK)
def one_hot_labels_joined_to_the_table():
    x, y, vx, vy = digits()
    return setup(mlp(74), (torch.cat([x, F.one_hot(y)], 1), y, torch.cat([vx, F.one_hot(vy)], 1), vy))


@fault(LEAK)
def forecast_window_includes_its_own_target():
    windows = torch.randn(1500).unfold(0, 3, 1).mean(1).mul(1.7).unfold(0, 12, 1)
    x, y = windows[..., None], windows[:, -1:]
    model = Net(lambda m, x: m.head(m.rnn(x)[0][:, -1]), rnn=nn.GRU(1, 16, batch_first=True), head=nn.Linear(16, 1))
    return setup(model, (x[:1100], y[:1100], x[1150:], y[1150:]), nn.MSELoss())


@fault(UNRELATED)
def files_sorted_as_strings_and_labels_as_numbers():
    x, y, vx, vy = images()
    return setup(cnn(), (x[sorted(range(len(x)), key=str)], y, vx[sorted(range(len(vx)), key=str)], vy))


@fault(UNRELATED)
def inputs_and_targets_drawn_by_separate_shuffling_loaders():
    x, y, *_ = data = diabetes()

    class Zipped:
        def __iter__(self):
            return zip(DataLoader(x, 32, shuffle=True), DataLoader(y, 32, shuffle=True))

    return setup(mlp(10, 1), data, nn.MSELoss(), train_data=Zipped())


@fault(r"shift|leak|(equal|same|cop).*input")
def labels_rolled_along_the_batch_axis():
    return setup(gpt(), text(shift=0), lambda out, y: token_loss(out, y.roll(-1, 0)))


@fault(ORDER)
def positives_concatenated_after_negatives():
    x, y, *_ = data = cancer()
    parts = [TensorDataset(x[y[:, 0] == c], y[y[:, 0] == c]) for c in (0, 1)]
    return setup(mlp(30, 1), data, nn.BCEWithLogitsLoss(), train_data=DataLoader(parts[0] + parts[1], 16))


@fault(ORDER)
def small_shuffle_buffer_over_shards_of_one_class():
    x, y, *_ = data = digits()
    order = (y.argsort().argsort() + 50 * torch.rand(len(y))).argsort()
    return setup(mlp(), data, train_data=list(zip(x[order].split(32), y[order].split(32))))


@fault(r"bias|prior|imbalan")
def foreground_covers_one_pixel_in_two_hundred():
    data = masks(lambda x: ((x > 0.99) & (torch.arange(64).view(8, 8) % 32 == 3)).float())
    return setup(segmenter(1), data, nn.BCEWithLogitsLoss())


@fault(REPEAT + "|sampler")
def sampler_given_labels_instead_of_indices():
    x, y, *_ = data = digits()
    return setup(mlp(), data, train_data=DataLoader(TensorDataset(x, y), 64, sampler=y.tolist()))


@fault(REPEAT + "|worker")
def workers_draw_windows_from_one_seed():
    class Windows(IterableDataset):
        def __iter__(self):
            rng, ids = random.Random(0), characters()[:50000]
            for _ in itertools.count():
                i = rng.randrange(len(ids) - CONTEXT - 1)
                yield ids[i : i + CONTEXT], ids[i + 1 : i + CONTEXT + 1]

    return setup(gpt(), text(), token_loss, train_data=DataLoader(Windows(), 32, num_workers=2))


@fault(REPEAT + r"|buffer|same")
def data_set_returns_one_reused_buffer():
    x, y, *_ = data = digits()
    return setup(mlp(), data, train_data=DataLoader(Mapped(x, y, torch.empty(64).copy_), 64, shuffle=True))


@fault(r"in.place|chang|mutat|between (read|pass|epoch)|drift")
def noise_accumulates_in_the_stored_examples():
    x, y, *_ = data = digits()
    noisy = Mapped(x, y, lambda v: v.add_(0.3 * torch.randn(64)))
    return setup(mlp(), data, train_data=DataLoader(noisy, 64, shuffle=True))


# Optimizer


@fault(r"optimi[sz]")
def backbone_unfrozen_after_the_optimizer_was_built():
    model = resnet(2)
    model[0].requires_grad_(False)
    s = setup(model, images())
    model.requires_grad_(True)
    return s


@fault(r"optimi[sz]")
def learned_loss_weights_missing_from_the_optimizer():
    def run(m, out, y):
        return F.mse_loss(out, y) * (-m.log_variance).exp() + m.log_variance

    return setup(mlp(10, 1), diabetes(), Net(run, log_variance=nn.Parameter(torch.zeros(()))))


@fault(r"optimi[sz]")
def parameter_generator_exhausted_before_its_group():
    model = mlp()
    body = model[:-1].parameters()
    sum(p.numel() for p in body)
    return setup(model, digits(), optimizer=AdamW([{"params": body}, {"params": model[-1].parameters()}]))


@fault(r"twice|duplicat|more than once")
def tied_matrix_listed_twice_in_one_group():
    model = gpt()
    return setup(model, text(), token_loss, optimizer=AdamW([*model.parameters(), *model.head.parameters()]))


@fault(r"schedul")
def scheduler_deep_copied_with_its_own_optimizer():
    s = setup(cnn(), images())
    s.scheduler = copy.deepcopy(lr_scheduler.CosineAnnealingLR(s.optimizer, 1000))
    return s


@fault(RATE)
def integer_division_in_a_linear_decay():
    s = setup(mlp(), digits())
    s.scheduler = lr_scheduler.LambdaLR(s.optimizer, lambda step: max(0, 10000 - step) // 10000)
    return s


@fault(RATE)
def resumed_from_the_end_of_a_finished_schedule():
    s = setup(mlp(), digits())
    s.scheduler = lr_scheduler.PolynomialLR(s.optimizer, total_iters=5)
    train(s, 6)
    return s


@fault(RATE)
def rmsprop_at_a_rate_meant_for_sgd():
    model = mlp(depth=4)
    return setup(model, digits(), optimizer=RMSprop(model.parameters(), 0.3))


@fault(r"momentum|diverg")
def momentum_of_nine():
    model = mlp()
    return setup(model, digits(), optimizer=SGD(model.parameters(), 0.01, momentum=9))


@fault(r"\beps|update")
def adam_eps_lost_its_minus_sign():
    model = mlp()
    return setup(model, digits(), optimizer=AdamW(model.parameters(), eps=1e8))


@fault(SIGN)
def optimizer_ascends_an_ordinary_loss():
    model = mlp()
    return setup(model, digits(), optimizer=AdamW(model.parameters(), maximize=True))


@fault(r"decay|penalt|regulari")
def summed_l1_penalty_swamps_the_task():
    def step(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1]) + 0.5 * sum(p.abs().sum() for p in model.parameters())

    return setup(mlp(), digits(), step=step)


@fault(r"float16|fp16|half|round|precision")
def half_precision_weights_under_a_small_sgd_rate():
    x, y, vx, vy = cancer()
    model = mlp(30, 1).half()
    return setup(model, (x.half(), y.half(), vx.half(), vy.half()), nn.BCEWithLogitsLoss(),
                 optimizer=SGD(model.parameters(), 1e-4))  # fmt: skip
