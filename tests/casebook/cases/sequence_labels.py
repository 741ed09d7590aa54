"""Labels of sequences: how far they are shifted, and whether their padding counts."""

import torch
import torch.nn.functional as F
from registry import fault, healthy
from setups import (
    CONTEXT,
    VOCAB,
    Net,
    char_rnn,
    digits,
    gpt,
    holdout,
    keyed,
    language_model,
    mlp,
    padded_text,
    setup,
    text,
    token_loss,
)
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.data import DataLoader

# The shift


@fault("labels_not_shifted")
def labels_not_shifted():
    return setup(gpt(), text(shift=0), token_loss)


@healthy
def labels_shifted_inside_the_loss():
    return setup(gpt(), text(shift=0), lambda out, y: token_loss(out[:, :-1], y[:, 1:]))


@healthy
def decoder_shifts_its_own_input_right():
    model = language_model(lambda m, h: m.rnn(F.pad(h, (0, 0, 1, -1)))[0], rnn=nn.GRU(32, 32, batch_first=True))
    return setup(model, text(shift=0), token_loss)


@fault("labels_not_shifted")
def char_lstm_step_scores_each_token_against_itself():
    return keyed(char_rnn(cell=nn.LSTM), text(), lambda m, b: token_loss(m(b["x"][:, :-1]), b["x"][:, :-1]))


@healthy
def spelling_corrector_whose_targets_mostly_equal_its_inputs():
    x, _, vx, _ = text()
    noisy, noisy_val = (torch.where(torch.rand(t.shape) < 0.2, torch.randint_like(t, 97, 123), t) for t in (x, vx))
    return setup(char_rnn(bidirectional=True), (noisy, x, noisy_val, vx), token_loss, lr=3e-3)


@fault("labels_not_shifted")
def labels_rolled_along_the_batch_axis():
    return setup(gpt(), text(shift=0), lambda out, y: token_loss(out, y.roll(-1, 0)))


@fault("labels_not_shifted")
def labels_shifted_the_wrong_way():
    x, y, vx, vy = text()
    model = language_model(lambda m, h: m.rnn(h)[0], rnn=nn.LSTM(32, 32, batch_first=True))
    return setup(model, (y, x, vy, vx), token_loss)


@healthy
def right_to_left_language_model():
    x, y, vx, vy = text()
    model = language_model(lambda m, h: m.rnn(h.flip(1))[0].flip(1), rnn=nn.GRU(32, 32, batch_first=True))
    return setup(model, (y, x, vy, vx), token_loss)


@fault("labels_shifted_twice")
def labels_shifted_twice():
    return setup(gpt(), text(), lambda out, y: token_loss(out[:, :-1], y[:, 1:]))


@fault("labels_shifted_twice")
def collator_and_model_both_shift_the_labels():
    def run(m, ids, labels):
        return {"loss": F.cross_entropy(m.lm(ids)[:, :-1].transpose(1, 2), labels[:, 1:])}

    return keyed(Net(run, lm=char_rnn()), text(), lambda m, b: m(b["x"], b["y"])["loss"])


@healthy
def second_head_predicts_two_tokens_ahead():
    def step(model, batch):
        h = model.rnn(model.embed(batch[0]))[0]
        return token_loss(model.head(h), batch[1]) + 0.3 * token_loss(model.far(h[:, :-1]), batch[1][:, 1:])

    return setup(
        language_model(None, rnn=nn.GRU(32, 32, batch_first=True), far=nn.Linear(32, VOCAB)), text(), step=step
    )


@healthy
def encoder_decoder_reverses_its_source():
    def run(m, source, prefix):
        source, prefix = (m.tokens(t) + m.places.weight for t in (source, prefix))
        return m.head(m.core(source, prefix, tgt_mask=nn.Transformer.generate_square_subsequent_mask(8)))

    x, _, vx, _ = (t[:, :8] for t in text())
    model = Net(
        run,
        tokens=nn.Embedding(VOCAB, 32),
        places=nn.Embedding(8, 32),
        head=nn.Linear(32, VOCAB),
        core=nn.Transformer(32, 4, 1, 1, 64, batch_first=True),
    )
    vx = vx[~(vx[:, None] == x).all(2).any(1)]
    return setup(
        model,
        (x, x.flip(1), vx, vx.flip(1)),
        step=lambda m, b: token_loss(m(b[0], F.pad(b[1], (1, -1), value=1)), b[1]),
    )


@healthy
def seq2seq_decoder_is_teacher_forced_on_shifted_targets():
    def run(m, source, target):
        state = m.encoder(m.embed(source))[1]
        return m.fc(m.decoder(m.embed(F.pad(target[:, :-1], (1, 0), value=2)), state)[0])

    model = Net(
        run,
        embed=nn.Embedding(VOCAB, 16),
        encoder=nn.GRU(16, 32, batch_first=True),
        decoder=nn.GRU(16, 32, batch_first=True),
        fc=nn.Linear(32, VOCAB),
    )
    x = text()[0][:, :12]
    return keyed(model, holdout(x, x.flip(1)), lambda m, b: token_loss(m(b["x"], b["y"]), b["y"]), lr=3e-3)


# Padding in the loss


@fault("padding_in_loss")
def padding_counted_in_the_loss():
    return setup(gpt(), padded_text(), token_loss)


@healthy
def padding_ignored_by_its_id():
    return setup(gpt(), padded_text(), lambda out, y: token_loss(out, y, ignore_index=0))


@fault("padding_in_loss")
def padding_id_differs_from_the_ignored_id():
    x, y, vx, vy = (t.masked_fill(t == 0, VOCAB - 1) for t in padded_text())
    model = language_model(lambda m, h: m.rnn(h)[0], rnn=nn.GRU(32, 32, batch_first=True))
    return setup(model, (x, y, vx, vy), lambda out, y: F.cross_entropy(out.transpose(1, 2), y, ignore_index=0))


@fault("padding_in_loss")
def pad_id_is_one_but_the_loss_ignores_zero():
    data = tuple(t.masked_fill(t == 0, 1) for t in padded_text())
    return keyed(char_rnn(), data, lambda m, b: token_loss(m(b["x"]), b["y"], ignore_index=0))


@healthy
def packed_sequences():
    def run(m, x):
        packed = pack_padded_sequence(m.tokens(x), (x != 0).sum(1).cpu(), batch_first=True, enforce_sorted=False)
        return m.head(pad_packed_sequence(m.rnn(packed)[0], batch_first=True, total_length=x.shape[1])[0])

    x, y, vx, vy = padded_text()
    unseen = ~(vx[:, None] == x).all(2).any(1)
    model = Net(run, tokens=nn.Embedding(VOCAB, 32, padding_idx=0), rnn=nn.GRU(32, 32), head=nn.Linear(32, VOCAB))
    return setup(model, (x, y, vx[unseen], vy[unseen]), lambda out, y: token_loss(out, y, ignore_index=0))


@fault("padding_in_loss")
def left_padding_with_the_last_id_is_scored():
    def pad(t):
        return torch.where(torch.arange(CONTEXT) < 16 + torch.arange(len(t))[:, None] % 12, VOCAB - 1, t)

    return setup(gpt(), tuple(map(pad, text())), token_loss)


@fault("padding_in_loss")
def padding_mask_applied_to_an_already_averaged_loss():
    return setup(gpt(), padded_text(), lambda out, y: (token_loss(out, y) * (y != 0)).sum() / (y != 0).sum())


@healthy
def padding_masked_by_hand():
    def loss(out, y):
        return (F.cross_entropy(out.mT, y, reduction="none") * (y != 0)).sum() / (y != 0).sum()

    return setup(gpt(), padded_text(), loss, val_data=None)


@healthy
def padding_removed_by_multiplying_with_a_mask():
    def step(model, batch):
        each = F.cross_entropy(model(batch["x"]).transpose(1, 2), batch["y"], reduction="none")
        return (each * (batch["y"] != 0)).sum() / (batch["y"] != 0).sum()

    return keyed(char_rnn(), padded_text(), step)


# Padding in the model


def pooled_rows(pool):
    """Digits as sequences of 4 to 8 rows, padded with zeros."""
    x, y, *_ = digits()
    mask = torch.arange(8) < torch.randint(4, 9, (len(x), 1))
    examples = [{"x": a, "mask": m, "y": b} for a, m, b in zip(x.view(-1, 8, 8) * mask[..., None], mask, y)]
    model = Net(lambda m, rows: m.body(rows), body=mlp(8, 10))

    def step(model, batch):
        return F.cross_entropy(pool(model(batch["x"]), batch), batch["y"])

    return setup(model, digits(), step=step, train_data=DataLoader(examples, 64, shuffle=True), val_data=None)


@fault("unused_mask")
def padded_rows_are_pooled_with_the_rest():
    return pooled_rows(lambda scores, _: scores.mean(1))


@healthy
def padded_rows_are_masked_out_of_the_pool():
    return pooled_rows(lambda scores, b: (scores * b["mask"][..., None]).sum(1) / b["mask"].sum(1, keepdim=True))


@healthy
def packed_sequences_with_both_final_states_joined():
    def run(m, x):
        packed = nn.utils.rnn.pack_padded_sequence(m.embed(x), (x != 0).sum(1).cpu(), True, enforce_sorted=False)
        return m.fc(m.rnn(packed)[1].transpose(0, 1).flatten(1))

    x, _, vx, _ = padded_text()
    y, vy = ((t == ord("e")).any(1).long() for t in (x, vx))
    model = Net(
        run, embed=nn.Embedding(VOCAB, 16, padding_idx=0), rnn=nn.GRU(16, 16, bidirectional=True), fc=nn.Linear(32, 2)
    )
    return setup(model, (x, y, vx, vy), lr=3e-3)
