"""Targets that the loss cannot use, classes that it hides, and labels that never vary."""

import torch
import torch.nn.functional as F
from registry import fault, healthy
from setups import (
    VOCAB,
    bag,
    cancer,
    char_rnn,
    cnn,
    convnet,
    digits,
    gpt,
    images,
    jitter,
    keyed,
    masks,
    mlp,
    pixel_tokens,
    reader,
    rows,
    segmenter,
    setup,
    text,
    token_loss,
    trained_mlp,
    unlabelled,
    wine,
    with_targets,
)
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

# Targets outside the loss's domain


@fault("target_outside_domain")
def binary_masks_left_at_255():
    return setup(segmenter(1), masks(lambda x: (x > 0.5) * 255.0), nn.BCEWithLogitsLoss())


@healthy
def grey_levels_as_soft_binary_targets():
    x, _, vx, _ = digits(1)
    return setup(mlp(64, 64), (x, x, vx, vx), nn.BCEWithLogitsLoss(reduction="sum"))


@fault("target_outside_domain")
def diagnoses_coded_one_and_two():
    return setup(mlp(30, 1), with_targets(cancer(), lambda y: y + 1), nn.BCEWithLogitsLoss())


@fault("target_outside_domain")
def plus_and_minus_one_labels_into_bce():
    x, y, vx, vy = cancer()
    return setup(mlp(30, 1), (x, 2 * y - 1, vx, 2 * vy - 1), F.binary_cross_entropy_with_logits)


@healthy
def hinge_on_signed_labels():
    return setup(mlp(30, 1), with_targets(cancer(), lambda y: 2 * y - 1), lambda out, y: (1 - out * y).relu().mean())


@fault("target_outside_domain")
def plus_minus_one_labels_into_bce():
    data = with_targets(pixel_tokens(), lambda y: torch.where(y < 5, 1.0, -1.0))
    return keyed(bag(1), data, lambda m, b: F.binary_cross_entropy_with_logits(m(b["x"]).squeeze(1), b["y"]))


@healthy
def plus_minus_one_labels_into_a_soft_margin():
    data = with_targets(pixel_tokens(), lambda y: torch.where(y < 5, 1.0, -1.0)[:, None])
    return setup(bag(1), data, nn.SoftMarginLoss(), lr=5e-3)


@fault("target_outside_domain")
def zero_and_one_labels_into_a_margin_loss():
    return setup(mlp(30, 1), cancer(), nn.SoftMarginLoss())


@fault("target_outside_domain")
def logits_and_targets_swapped_in_functional_bce():
    return setup(mlp(30, 1), cancer(), lambda out, y: F.binary_cross_entropy_with_logits(y, out))


@fault("target_outside_domain")
def kl_target_given_as_raw_scores():
    x, _, vx, _ = digits()
    teacher = trained_mlp().requires_grad_(False)
    return setup(mlp(64, 10, nn.LogSoftmax(1)), (x, teacher(x), vx, teacher(vx)), nn.KLDivLoss(reduction="batchmean"))


@fault("target_outside_domain")
def kl_told_that_plain_probabilities_are_logarithms():
    data = with_targets(digits(), lambda y: F.one_hot(y) * 0.9 + 0.01)
    return setup(mlp(64, 10, nn.LogSoftmax(1)), data, nn.KLDivLoss(reduction="batchmean", log_target=True))


@fault("target_outside_domain")
def smoothing_added_without_dividing_by_the_class_count():
    return setup(mlp(), with_targets(digits(), lambda y: F.one_hot(y) * 0.9 + 0.1))


@healthy
def mixup_blends_examples_and_their_soft_labels():
    def step(model, batch):
        x = batch["x"]
        y = F.one_hot(batch["y"], 10).float()
        if model.training:
            share = 0.5 + 0.5 * torch.rand(())
            other = torch.randperm(len(x))
            x = share * x + (1 - share) * x[other]
            y = share * y + (1 - share) * y[other]
        return F.cross_entropy(model(x), y)

    return keyed(convnet(), images(), step)


@healthy
def cutmix_in_the_collate_function():
    def collate(examples):
        x, y = torch.utils.data.default_collate(examples)
        y = F.one_hot(y, 10).float()
        cut = int(torch.randint(4, 9, ()))
        return torch.cat([x[:, :, :cut], x.roll(1, 0)[:, :, cut:]], 2), torch.lerp(y.roll(1, 0), y, cut / 8)

    data = images()
    x, y, *_ = data
    return setup(cnn(), data, train_data=DataLoader(TensorDataset(x, y), 64, shuffle=True, collate_fn=collate))


@fault("target_outside_domain")
def multi_hot_tags_into_softmax_cross_entropy():
    data = with_targets(images(), lambda y: torch.stack([y % 2 == 0, y > 4, y % 3 == 0, y < 8], 1).float())
    return setup(convnet(4), data)


@healthy
def multi_hot_tags_into_weighted_bce():
    data = with_targets(images(), lambda y: torch.stack([y % 2 == 0, y > 4, y % 3 == 0, y < 8], 1).float())
    return setup(convnet(4), data, nn.BCEWithLogitsLoss(pos_weight=(1 - data[1].mean(0)) / data[1].mean(0)))


# Ignored labels


@fault("ignored_class")
def ignore_index_hides_a_real_class():
    return setup(mlp(), digits(), nn.CrossEntropyLoss(ignore_index=0))


@healthy
def most_training_labels_withheld_as_minus_one():
    x, y, vx, vy = digits()
    return setup(mlp(), (x, y.masked_fill(torch.rand(len(y)) < 0.7, -1), vx, vy), nn.CrossEntropyLoss(ignore_index=-1))


@fault("ignored_class")
def class_weight_rounded_down_to_zero():
    data = digits()
    counts = data[1].bincount()
    return setup(mlp(), data, nn.CrossEntropyLoss((counts.sum() // (10 * counts)).float()))


@fault("ignored_class")
def padding_mask_drops_the_first_real_class():
    return setup(mlp(13, 3), wine(), lambda out, y: F.cross_entropy(out[y > 0], y[y > 0]))


@fault("ignored_class", missed="in per-token labels, an ignored real class looks like padding")
def tagger_ignores_tag_zero_which_is_a_real_tag():
    x, _, vx, _ = text()
    tags = torch.zeros(VOCAB, dtype=torch.long)  # 0 other, 1 consonant, 2 vowel; nothing is padded
    tags[97:123] = 1
    tags[list(b"aeiou")] = 2
    return keyed(char_rnn(3), (x, tags[x], vx, tags[vx]), lambda m, b: token_loss(m(b["x"]), b["y"], 0))


@fault("every_label_ignored")
def every_label_masked():
    x, y, vx, vy = text()
    return setup(gpt(), (x, torch.full_like(y, -100), vx, vy), token_loss)


@fault("every_label_ignored")
def void_label_painted_over_every_pixel():
    def label(x):
        classes = (x[:, 0] * 2.99).long()
        return classes.masked_fill(classes >= 0, 255)

    return keyed(segmenter(3), masks(label), lambda m, b: F.cross_entropy(m(b["x"]), b["y"], ignore_index=255))


@healthy
def void_border_ignored_as_255():
    data = masks(lambda x: F.pad((x[:, 0, 1:-1, 1:-1] * 2.99).long(), (1, 1, 1, 1), value=255))
    return setup(segmenter(3), data, nn.CrossEntropyLoss(ignore_index=255))


# The number of classes


@fault("head_too_wide")
def head_left_at_a_hundred_classes():
    return setup(mlp(64, 100), digits())


@healthy
def head_with_two_spare_classes():
    return setup(mlp(64, 12), digits())


@fault("constant_target")
def class_masks_divided_by_255():
    return setup(segmenter(3), masks(lambda x: ((x[:, 0] * 2.99).long() / 255).long()))


@healthy
def per_pixel_classes():
    return setup(segmenter(3), masks(lambda x: (x[:, 0] * 2.99).long()))


@fault("constant_target")
def argmax_of_a_label_column_that_is_not_one_hot():
    data = with_targets(rows(), lambda y: y[:, None])
    return keyed(reader(), data, lambda m, b: F.cross_entropy(m(b["x"]), b["y"].argmax(1)))


@healthy
def positive_pair_always_in_column_zero():
    queue = F.normalize(torch.randn(256, 32), dim=1)

    def step(model, batch):
        q, k = (F.normalize(model(jitter(batch[0])), dim=1) for _ in range(2))
        logits = torch.cat([(q * k.detach()).sum(1, keepdim=True), q @ queue.T], 1)
        return F.cross_entropy(logits / 0.2, torch.zeros(len(q), dtype=torch.long))

    return setup(mlp(64, 32), digits(), step=step)


@healthy
def discriminator_with_constant_targets_per_term():
    generator = mlp(8, 64, nn.Sigmoid())

    def step(model, x):
        real = model(x)
        fake = model(generator(torch.randn(len(x), 8)).detach())
        bce = F.binary_cross_entropy_with_logits
        return bce(real, torch.full_like(real, 0.9)) + bce(fake, torch.zeros_like(fake))

    return unlabelled(mlp(64, 1, act=lambda: nn.LeakyReLU(0.2)), step, scale=1)
