"""The same kinds of silent fault on other models and in other spellings, and their relatives."""

import random

import torch
import torch.nn.functional as F
from setups import (
    VOCAB, Mapped, Net, Setup, cancer, cnn, diabetes, digits, fault, gpt, images, masks, mlp,
    padded_text, reinit, rows, segmenter, setup, text, token_loss, trained_mlp,
)  # fmt: skip
from sklearn import datasets
from torch import nn
from torch.optim.lr_scheduler import CosineAnnealingLR, ExponentialLR, LambdaLR, OneCycleLR
from torch.utils.data import DataLoader, TensorDataset

BAD_GRADIENT = r"gradient.*(nan|finite|\binf)|(nan|finite|\binf).*gradient"
BAD_DATA = r"(input|data|column|feature|target|label).*(nan|finite|\binf)|(nan|finite|\binf).*(input|data|target|label)"
CUT = r"gradient|detach|graph"
FUTURE = r"causal|future|later (token|position)|look.?ahead"
IGNORED = r"(ignor|independ|depend|unused|affect|effect).*input|input.*(ignor|unused|never|affect|effect)"
LAYOUT = r"layout|permut|transpos|reshap|class.(axis|dim)|scrambl|align"
LEAK = r"leak|(feature|column|input).*(target|label)|(target|label).*(feature|column)"
MIXING = r"other (example|sample|row)|across (the )?(batch|example|sample)|batch.(axis|dim)|\bmix"
OVERLAP = r"overlap|leak|also.*train|in both|duplicat"
RATE = r"learning.rate|\blr\b"
REPEATS = r"sampler|duplicat|repeat|distinct|identical|same (example|sample|row|batch)"
SIGN = r"\bsign\b|negat|maximi|ascen|minus|reward|wrong (way|direction)"
UNREGISTERED = r"regist|not (a|among|in).*(parameter|module)|Module(List|Dict)|nn\.Parameter"


def keyed(model, columns, step):
    """A set-up on dict batches; each column is a (training, validation) pair."""

    def loader(part):
        examples = [dict(zip(columns, row)) for row in zip(*(pair[part] for pair in columns.values()))]
        return DataLoader(examples, 64, shuffle=part == 0)

    return Setup(model, loader(0), loader(1), torch.optim.AdamW(model.parameters()), step=step)


def two_heads():
    return Net(lambda m, x: (m.digit(h := m.body(x)), m.ink(h)), body=mlp(64, 96, nn.ReLU(), depth=1),
               digit=nn.Linear(96, 10), ink=nn.Linear(96, 1))  # fmt: skip


def ink(x):
    return (x.mean(1) - x.mean()) / x.mean(1).std()


def language_model(mix, **parts):
    return Net(lambda m, x: m.head(mix(m, m.tokens(x))), tokens=nn.Embedding(VOCAB, 32), head=nn.Linear(32, VOCAB),
               **parts)  # fmt: skip


def between(middle, **parts):
    """A digit classifier with `middle` between its encoder and its head."""
    return Net(lambda m, x: m.head(middle(m, m.encoder(x))), encoder=mlp(64, 96, depth=1),
               head=mlp(96, 10, depth=1), **parts)  # fmt: skip


# The loss


@fault(r"softmax|probabilit")
def exp_over_sum_before_cross_entropy():
    model = Net(lambda m, x: (e := m.net(x).exp()) / e.sum(1, keepdim=True), net=cnn())
    return setup(model, images(), F.cross_entropy)


@fault(r"softmax|probabilit")
def softmax_before_a_hand_written_cross_entropy():
    model = Net(lambda m, x: m.net(x).softmax(-1), net=mlp())
    return setup(model, digits(), lambda out, y: (out.logsumexp(1) - out.gather(1, y[:, None])[:, 0]).mean())


@fault(r"softmax|probabilit")
def softmax_on_the_second_of_two_heads():
    def loss(out, y):
        return F.cross_entropy(out[0], y) + 0.5 * F.cross_entropy(out[1], y % 3)

    model = Net(lambda m, x: (m.fine(h := m.body(x)), F.softmax(m.coarse(h), 1)), body=mlp(64, 96, nn.ReLU(), depth=1),
                fine=nn.Linear(96, 10), coarse=nn.Linear(96, 3))  # fmt: skip
    return setup(model, digits(), loss)


@fault(r"sigmoid|probabilit")
def hand_written_sigmoid_before_a_mask_loss():
    model = Net(lambda m, x: 1 / (1 + torch.exp(-m.net(x))), net=segmenter(1))
    return setup(model, masks(lambda x: (x > 0.5).float()), F.binary_cross_entropy_with_logits)


@fault(r"sigmoid|probabilit|bound|between 0 and 1")
def sigmoid_before_cross_entropy():
    return setup(Net(lambda m, x: m.net(x).sigmoid(), net=cnn()), images())


@fault(r"softmax|sum.? to (1|one)|multi.?label")
def softmax_on_a_multi_label_task():
    x, y, vx, vy = digits()
    y, vy = (torch.stack([t % 2 == 0, t > 3, t < 7, t % 3 == 0], 1).float() for t in (y, vy))
    return setup(mlp(64, 4, nn.Softmax(1)), (x, y, vx, vy), nn.BCELoss())


@fault(r"target|teacher")
def kl_target_given_as_raw_scores():
    x, _, vx, _ = digits()
    teacher = trained_mlp().requires_grad_(False)
    return setup(mlp(64, 10, nn.LogSoftmax(1)), (x, teacher(x), vx, teacher(vx)), nn.KLDivLoss(reduction="batchmean"))


@fault(r"target|label")
def plus_and_minus_one_labels_into_bce():
    x, y, vx, vy = cancer()
    return setup(mlp(30, 1), (x, 2 * y - 1, vx, 2 * vy - 1), F.binary_cross_entropy_with_logits)


@fault(r"target|label")
def zero_and_one_labels_into_a_margin_loss():
    return setup(mlp(30, 1), cancer(), nn.SoftMarginLoss())


@fault(r"broadcast|shape")
def hand_written_squared_error_broadcasts():
    return setup(Net(lambda m, x: m.net(x).squeeze(-1), net=mlp(10, 1)), diabetes(), lambda o, y: ((o - y) ** 2).mean())


@fault(r"broadcast|shape")
def auxiliary_regression_head_broadcasts():
    def step(model, batch):
        digit, amount = model(batch["pixels"])
        return F.cross_entropy(digit, batch["digit"]) + F.smooth_l1_loss(amount, batch["ink"])

    x, y, vx, vy = digits()
    return keyed(two_heads(), {"pixels": (x, vx), "digit": (y, vy), "ink": (ink(x), ink(vx))}, step)


@fault(LAYOUT + r"|view")
def token_scores_reshaped_instead_of_transposed():
    return setup(gpt(), text(), lambda out, y: F.cross_entropy(out.reshape(len(y), VOCAB, -1), y))


@fault(LAYOUT + r"|view")
def pixel_scores_flattened_with_channels_first():
    data = masks(lambda x: (x[:, 0] * 2.99).long())
    return setup(segmenter(3), data, lambda out, y: F.cross_entropy(out.reshape(-1, 3), y.reshape(-1)))


@fault(r"axis|\bdim|log.?(prob|softmax)")
def log_softmax_over_image_columns():
    model = Net(lambda m, x: F.log_softmax(m.net(x), -1), net=segmenter(3))
    return setup(model, masks(lambda x: (x[:, 0] * 2.99).long()), F.nll_loss)


@fault(r"range|bound|reach|negative")
def sigmoid_decoder_for_standardized_pixels():
    x, _, vx, _ = digits()
    model = Net(lambda m, x: torch.sigmoid(m.decode(m.encode(x))), encode=mlp(64, 8, depth=1), decode=mlp(8, 64))
    return setup(model, (x, x, vx, vx), F.mse_loss)


@fault(r"range|bound|reach|negative|relu|clamp")
def clamped_output_for_signed_targets():
    return setup(Net(lambda m, x: (m.net(x) + 0.2).clamp(min=0), net=mlp(10, 1)), diabetes(), F.l1_loss)


@fault(SIGN)
def log_likelihood_without_its_minus_sign():
    return setup(mlp(), digits(), lambda out, y: (F.one_hot(y, 10) * out.log_softmax(1)).sum(1).mean())


@fault(SIGN)
def dice_score_minimized():
    def dice(out, y):
        return 2 * (out.sigmoid() * y).sum() / (out.sigmoid().sum() + y.sum())

    return setup(segmenter(1), masks(lambda x: (x > 0.5).float()), dice)


@fault(CUT + r"|\bitem\b")
def second_loss_added_as_a_python_number():
    def step(model, batch):
        digit, amount = model(batch["pixels"])
        return F.cross_entropy(digit, batch["digit"]) + F.mse_loss(amount[:, 0], batch["ink"]).item()

    x, y, vx, vy = digits()
    return keyed(two_heads(), {"pixels": (x, vx), "digit": (y, vy), "ink": (ink(x), ink(vx))}, step)


@fault(r"\bpad")
def padding_id_differs_from_the_ignored_id():
    x, y, vx, vy = (t.masked_fill(t == 0, VOCAB - 1) for t in padded_text())
    model = language_model(lambda m, h: m.rnn(h)[0], rnn=nn.GRU(32, 32, batch_first=True))
    return setup(model, (x, y, vx, vy), lambda out, y: F.cross_entropy(out.transpose(1, 2), y, ignore_index=0))


@fault(r"ignor|weight.*(zero|\b0\b)|zero.*weight")
def class_weight_rounded_down_to_zero():
    data = digits()
    counts = data[1].bincount()
    return setup(mlp(), data, nn.CrossEntropyLoss((counts.sum() // (10 * counts)).float()))


# The model


@fault(UNREGISTERED)
def heads_in_a_python_dict():
    model = Net(lambda m, x: m.heads["digit"](m.body(x)), body=cnn()[:-1], heads={"digit": nn.Linear(512, 10)})
    return setup(model, images())


@fault(UNREGISTERED)
def parameter_unsqueezed_into_a_plain_tensor():
    def run(m, x):
        return m.head(m.layer(m.embed(x) + m.places).mean(1))

    model = Net(run, embed=nn.Linear(8, 32), places=nn.Parameter(torch.randn(8, 32)).unsqueeze(0),
                layer=nn.TransformerEncoderLayer(32, 4, 64, batch_first=True), head=nn.Linear(32, 10))  # fmt: skip
    return setup(model, rows())


@fault(UNREGISTERED + r"|(creat|built|construct).*(forward|call|step)|rebuilt|optimi[sz]")
def head_assigned_anew_on_every_call():
    def run(m, x):
        h = m.body(x)
        m.head = nn.Linear(h.shape[1], 10)
        return m.head(h)

    return setup(Net(run, body=cnn()[:-1]), images())


@fault(r"same|shar|repeat")
def one_encoder_layer_appended_four_times():
    layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
    layers = nn.Sequential(*(layer for _ in range(4)))
    return setup(nn.Sequential(nn.Linear(8, 32), layers, nn.Flatten(), nn.Linear(256, 10)), rows())


@fault(CUT)
def features_pass_through_numpy():
    return setup(between(lambda m, h: torch.from_numpy(h.detach().numpy().clip(0, 6))), digits())


@fault(CUT + r"|round")
def rounding_without_a_straight_through_gradient():
    return setup(between(lambda m, h: torch.round(8 * h) / 4), digits())


@fault(CUT)
def latent_drawn_with_sample_instead_of_rsample():
    def run(m, x):
        mean, spread = m.encode(x).chunk(2, 1)
        return m.decode(torch.distributions.Normal(mean, F.softplus(spread)).sample())

    x, _, vx, _ = digits()
    return setup(Net(run, encode=mlp(64, 16, depth=1), decode=mlp(8, 64, depth=1)), (x, x, vx, vx), F.mse_loss)


@fault(CUT + r"|unused|never (used|called)")
def second_layer_skipped_by_a_typo():
    def run(m, x):
        h = F.relu(m.first(x))
        F.relu(m.second(h))
        return m.head(h)

    return setup(Net(run, first=nn.Linear(64, 96), second=nn.Linear(96, 96), head=nn.Linear(96, 10)), digits())


@fault(MIXING)
def features_normalized_along_the_batch():
    return setup(between(lambda m, h: 8 * F.normalize(h, dim=0)), digits())


@fault(MIXING)
def attention_pooling_normalized_over_examples():
    def run(m, x):
        h = m.rnn(x)[0]
        return m.head((m.score(h).softmax(0) * h).flatten(1))

    model = Net(run, rnn=nn.GRU(8, 32, batch_first=True), score=nn.Linear(32, 1), head=nn.Linear(256, 10))
    return setup(model, rows())


@fault(MIXING)
def batch_viewed_as_time_first():
    def run(m, x):
        return m.head(m.rnn(x.view(8, len(x), 8))[0][-1])

    return setup(Net(run, rnn=nn.RNN(8, 48), head=nn.Linear(48, 10)), rows())


@fault(FUTURE)
def bidirectional_language_model():
    model = language_model(lambda m, h: m.rnn(h)[0], rnn=nn.LSTM(32, 16, batch_first=True, bidirectional=True))
    return setup(model, text(), token_loss)


@fault(FUTURE)
def convolution_padded_on_both_sides():
    model = language_model(lambda m, h: F.gelu(m.conv(h.mT)).mT, conv=nn.Conv1d(32, 32, 3, padding="same"))
    return setup(model, text(), token_loss)


@fault(FUTURE)
def group_norm_over_time_after_a_causal_convolution():
    model = language_model(lambda m, h: F.gelu(m.norm(m.conv(F.pad(h.mT, (2, 0))))).mT,
                           conv=nn.Conv1d(32, 32, 3), norm=nn.GroupNorm(4, 32))  # fmt: skip
    return setup(model, text(), token_loss)


@fault(FUTURE)
def mask_of_ones_added_to_the_scores():
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, torch.ones(q.shape[2], q.shape[2]).tril())

    return setup(gpt(attend), text(), token_loss)


@fault(FUTURE)
def causal_mask_off_by_one():
    def attend(q, k, v):
        scores = q @ k.mT / q.shape[-1] ** 0.5
        return scores.masked_fill(torch.ones_like(scores).triu(2).bool(), -torch.inf).softmax(-1) @ v

    return setup(gpt(attend), text(), token_loss)


@fault(IGNORED + r"|bottom")
def top_half_passed_to_both_towers():
    x, y, vx, vy = digits()
    model = Net(lambda m, top, bottom: m.head(torch.cat([m.upper(top), m.lower(top)], 1).relu()),
                upper=nn.Linear(32, 48), lower=nn.Linear(32, 48), head=nn.Linear(96, 10))  # fmt: skip
    columns = {"top": (x[:, :32], vx[:, :32]), "bottom": (x[:, 32:], vx[:, 32:]), "digit": (y, vy)}
    return keyed(model, columns, lambda m, b: F.cross_entropy(m(b["top"], b["bottom"]), b["digit"]))


@fault(IGNORED + r"|first (step|position)")
def first_step_read_instead_of_the_last():
    model = Net(lambda m, x: m.head(m.rnn(x)[0][:, 0]), rnn=nn.GRU(8, 48, batch_first=True), head=nn.Linear(48, 10))
    return setup(model, rows())


@fault(r"non.?linear|affine|activation|is linear|linear (function|map)")
def activations_computed_and_thrown_away():
    def run(m, x):
        for conv in m.convs:
            x = conv(x)
            x.relu()
        return m.head(x.flatten(1))

    convs = nn.ModuleList(nn.Conv2d(c, 8, 3, padding=1) for c in (1, 8, 8))
    return setup(Net(run, convs=convs, head=nn.Linear(512, 10)), images())


@fault(r"(one|single|1) (class|logit|output|element|value)|size.(1|one)|constant|" + IGNORED)
def softmax_over_a_single_output():
    return setup(Net(lambda m, x: torch.softmax(m.net(x), 1), net=mlp(30, 1)), cancer(), F.binary_cross_entropy)


@fault(r"norm|constant|" + IGNORED)
def instance_norm_averaged_to_a_constant():
    return setup(nn.Sequential(segmenter(16), nn.InstanceNorm2d(16), nn.AdaptiveAvgPool2d(1), nn.Flatten(),
                               nn.Linear(16, 10)), images())  # fmt: skip


@fault(r"dropout|random|determin")
def attention_dropout_ignores_the_mode():
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, dropout_p=0.2, is_causal=True)

    return setup(gpt(attend), text(), token_loss)


@fault(r"\beval|running|\bmode\b")
def functional_batch_norm_always_in_training():
    model = between(lambda m, h: F.batch_norm(h, m.mean, m.var, training=True).relu(),
                    mean=nn.Buffer(torch.zeros(96)), var=nn.Buffer(torch.ones(96)))  # fmt: skip
    return setup(model, digits())


@fault(r"pretrained|loaded|overwrit")
def initializer_applied_after_loading():
    return setup(reinit(trained_mlp(), nn.init.xavier_uniform_), digits(), pretrained=True)


@fault(r"pretrained|loaded|overwrit")
def backbone_keys_lack_their_prefix():
    model = Net(lambda m, x: m.head(m.backbone(x)), backbone=mlp()[:-1], head=nn.Linear(96, 10))
    model.load_state_dict(trained_mlp().state_dict(), strict=False)
    return setup(model, digits(), pretrained=["backbone"])


# The signal


@fault(r"symmetr|identical|constant|same")
def raw_parameters_filled_with_one_value():
    model = Net(lambda m, x: torch.tanh(x @ m.w1) @ m.w2, w1=nn.Parameter(torch.full((64, 48), 0.02)),
                w2=nn.Parameter(torch.full((48, 10), 0.02)))  # fmt: skip
    return setup(model, digits())


@fault(r"vanish|shrink|too small")
def deep_convolutions_with_tiny_weights():
    body = nn.Sequential(*(m for c in [1] + [12] * 7 for m in (nn.Conv2d(c, 12, 3, padding=1), nn.SiLU())))
    reinit(body, lambda w: nn.init.normal_(w, std=0.01))
    return setup(nn.Sequential(body, nn.Flatten(), nn.Linear(768, 10)), images())


@fault(r"explod|grow|too large|init(ial)?.loss")
def recurrence_with_a_gain_above_one():
    model = language_model(lambda m, h: m.rnn(h)[0], rnn=nn.RNN(32, 32, nonlinearity="relu", batch_first=True))
    nn.init.orthogonal_(model.rnn.weight_hh_l0, gain=2.5)
    return setup(model, text(), token_loss)


@fault(r"saturat")
def large_weights_saturate_a_functional_tanh():
    model = between(lambda m, h: torch.tanh(h))
    nn.init.normal_(model.encoder[-1].weight, std=10.0)
    return setup(model, digits())


@fault(r"dead|inactive|never (fire|activ)")
def negative_norm_bias_kills_a_clamp():
    model = between(lambda m, h: m.norm(h).clamp_min(0), norm=nn.LayerNorm(96))
    nn.init.constant_(model.norm.bias, -3.0)
    return setup(model, digits())


@fault(BAD_GRADIENT)
def where_hides_a_root_of_negative_values():
    return setup(between(lambda m, h: torch.where(h > 0, h.sqrt(), 0.0)), digits())


@fault(BAD_GRADIENT + r"|" + BAD_DATA)
def missing_targets_masked_after_the_square():
    x, y, vx, vy = diabetes()
    y[::7] = torch.nan
    return setup(mlp(10, 1), (x, y, vx, vy), lambda out, y: (out - y).square().nanmean())


# The data


@fault(BAD_DATA)
def blank_columns_divided_by_their_zero_spread():
    x, y, vx, vy = digits(16)
    return setup(mlp(), ((x - x.mean(0)) / x.std(0), y, (vx - x.mean(0)) / x.std(0), vy))


@fault(BAD_DATA)
def one_validation_target_is_infinite():
    data = diabetes()
    data[3][70] = -torch.inf
    return setup(mlp(10, 1), data, F.huber_loss)


@fault(r"(input|column|feature).*(scale|normal|standard|range|large)|(scale|normal|standard).*(input|column|feature)")
def one_column_holds_timestamps():
    x, y, vx, vy = cancer()
    x, vx = (torch.cat([t, 1.7e9 + 3e7 * torch.rand(len(t), 1)], 1) for t in (x, vx))
    return setup(mlp(31, 1), (x, y, vx, vy), nn.BCEWithLogitsLoss())


@fault(r"sentinel|outlier|extreme|-?999|(input|column|feature).*(scale|range|large)")
def missing_values_coded_as_minus_9999():
    data = cancer()
    data[0][::25, 3] = data[2][::25, 3] = -9999.0
    return setup(mlp(30, 1), data, nn.BCEWithLogitsLoss())


@fault(OVERLAP)
def oversampled_before_the_split():
    x, y, *_ = cancer()
    order = torch.cat([torch.arange(len(x)), (y[:, 0] == 0).nonzero()[:, 0]])
    order = order[torch.randperm(len(order))]
    train, val = order[130:], order[:130]
    return setup(mlp(30, 1), (x[train], y[train], x[val], y[val]), nn.BCEWithLogitsLoss())


@fault(OVERLAP)
def validation_windows_cut_from_the_training_text():
    x, y, *_ = text()
    return keyed(gpt(), {"ids": (x, x[-300:]), "next": (y, y[-300:])}, lambda m, b: token_loss(m(b["ids"]), b["next"]))


@fault(r"\bval.*(label|class|target)|(label|class|target).*\bval")
def validation_classes_numbered_differently():
    x, y, vx, vy = digits()
    return setup(mlp(), (x, y, vx, torch.tensor([8, 5, 4, 9, 1, 7, 6, 3, 2, 0])[vy]))


@fault(r"\bval.*(target|label)|(target|label).*\bval")
def only_the_training_targets_are_standardized():
    return setup(mlp(10, 1), diabetes()[:2] + diabetes(raw_targets=True)[2:], F.mse_loss)


@fault(r"\bval")
def validation_columns_in_another_order():
    x, y = datasets.load_iris(return_X_y=True)
    x, y, val = torch.tensor(x).float() / 4, torch.tensor(y), torch.arange(150) % 3 == 0
    return setup(mlp(4, 3), (x[~val], y[~val], x[val].flip(1), y[val]))


@fault(LEAK)
def feature_derived_from_the_regression_target():
    x, y, vx, vy = diabetes()
    x, vx = (torch.cat([a[:, :4], 0.3 - 0.8 * b, a[:, 4:]], 1) for a, b in ((x, y), (vx, vy)))
    return setup(mlp(11, 1), (x, y, vx, vy), F.mse_loss)


@fault(r"signal|unrelated|shuffled|random|pair|align|shift")
def labels_one_row_out_of_step():
    x, y, vx, vy = images()
    return setup(cnn(), (x[1:], y[:-1], vx[1:], vy[:-1]))


@fault(r"shift|leak|(equal|same|cop).*input|previous|earlier")
def labels_shifted_the_wrong_way():
    x, y, vx, vy = text()
    model = language_model(lambda m, h: m.rnn(h)[0], rnn=nn.LSTM(32, 32, batch_first=True))
    return setup(model, (y, x, vy, vx), token_loss)


@fault(r"shuffl|sorted|order")
def list_of_batches_sorted_by_a_continuous_target():
    x, y, *_ = data = diabetes()
    return setup(mlp(10, 1), data, F.mse_loss, train_data=[(x[i], y[i]) for i in y[:, 0].argsort().split(32)])


@fault(r"class|label")
def sorted_data_split_without_shuffling():
    x, y, *_ = digits()
    train, val = y < 8, y >= 8
    return setup(mlp(), (x[train], y[train], x[val], y[val]))


@fault(r"bias|prior|imbalan")
def one_class_holds_nearly_every_example():
    x, y, vx, vy = images()
    y, vy = ((t == 3) * (torch.arange(len(t)) % 6 == 0) * 1 for t in (y, vy))
    return setup(nn.Sequential(*cnn()[:-1], nn.Linear(512, 2)), (x, y, vx, vy))


@fault(REPEATS)
def index_wrapped_by_the_batch_size():
    class Wrapped(TensorDataset):
        def __getitem__(self, i):
            return super().__getitem__(i % 64)

    x, y, *_ = data = digits()
    return setup(mlp(), data, train_data=DataLoader(Wrapped(x, y), 64, shuffle=True))


@fault(REPEATS + r"|seed")
def stream_reseeded_for_every_batch():
    class Stream:
        def __iter__(self):
            while True:
                picks = random.Random(0).sample(range(len(x)), 64)
                yield x[picks], y[picks]

    x, y, *_ = data = digits()
    return setup(mlp(), data, train_data=Stream())


@fault(r"in.?place|mutat|chang|between reads|drift")
def normalized_in_place_on_every_read():
    x, y, vx, vy = digits(1)
    train_data = DataLoader(Mapped(x, y, lambda v: v.sub_(0.3).div_(0.4)), 64, shuffle=True)
    return setup(mlp(), (x, y, (vx - 0.3) / 0.4, vy), train_data=train_data)


# The optimizer


@fault(r"optimi[sz]")
def groups_by_name_miss_the_recurrent_weights():
    model = language_model(lambda m, h: m.rnn(h)[0], rnn=nn.GRU(32, 32, batch_first=True))
    groups = [{"params": [p for n, p in model.named_parameters() if n.endswith(end)], "weight_decay": decay}
              for end, decay in (("weight", 0.1), ("bias", 0.0))]  # fmt: skip
    return setup(model, text(), token_loss, optimizer=torch.optim.AdamW(groups))


@fault(r"optimi[sz]")
def weights_loaded_by_assignment_after_the_optimizer():
    s = setup(cnn(), images())
    s.model.load_state_dict(cnn().state_dict(), assign=True)
    return s


@fault(r"schedul")
def scheduler_bound_to_a_discarded_optimizer():
    s = setup(mlp(), digits())
    s.scheduler = CosineAnnealingLR(torch.optim.SGD(s.model.parameters(), 0.1), 1000)
    return s


@fault(RATE + r"|schedul")
def decay_of_a_tenth_at_every_step():
    s = setup(mlp(), digits())
    s.scheduler = ExponentialLR(s.optimizer, 0.1)
    return s


@fault(RATE + r"|schedul")
def one_cycle_peaks_at_a_divergent_rate():
    s = setup(mlp(), digits())
    s.scheduler = OneCycleLR(s.optimizer, 10.0, total_steps=1000, div_factor=1e4)
    return s


@fault(RATE + r"|schedul")
def warmup_that_never_stops_rising():
    s = setup(mlp(), digits())
    s.scheduler = LambdaLR(s.optimizer, lambda step: step + 1 / 500)
    return s


@fault(RATE + r"|update")
def one_group_at_a_rate_of_zero():
    model = between(lambda m, h: h.relu())
    groups = [{"params": model.encoder.parameters(), "lr": 1e-3 // 10}, {"params": model.head.parameters()}]
    return setup(model, digits(), optimizer=torch.optim.Adam(groups))


@fault(RATE + r"|update")
def plain_sgd_at_a_fine_tuning_rate():
    model = mlp()
    return setup(model, digits(), optimizer=torch.optim.SGD(model.parameters(), 1e-7))


@fault(r"decay")
def weight_decay_lost_its_minus_sign():
    model = cnn()
    return setup(model, images(), optimizer=torch.optim.Adam(model.parameters(), weight_decay=5e4))


@fault(r"decay")
def momentum_value_given_as_weight_decay():
    model = mlp()
    return setup(model, digits(), optimizer=torch.optim.SGD(model.parameters(), 0.05, weight_decay=0.9))


@fault(r"bfloat16|bf16|round|precision")
def sgd_steps_vanish_in_bfloat16():
    x, y, vx, vy = digits()
    model = mlp().bfloat16()
    return setup(model, (x.bfloat16(), y, vx.bfloat16(), vy), optimizer=torch.optim.SGD(model.parameters(), 1e-3))
