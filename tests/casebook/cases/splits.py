"""How the validation data relates to the training data."""

import numpy as np
import torch
import torch.nn.functional as F
from registry import fault, healthy
from setups import (
    VOCAB,
    Mapped,
    bag,
    cancer,
    cnn,
    convnet,
    diabetes,
    digits,
    from_columns,
    gpt,
    holdout,
    images,
    jitter,
    masks,
    mlp,
    pixel_tokens,
    reader,
    rows,
    setup,
    split,
    text,
    token_loss,
)
from sklearn import datasets
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

# Overlap


@fault("validation_overlap")
def a_third_of_validation_is_training_data():
    x, y, vx, vy = digits()
    return setup(mlp(), (x, y, torch.cat([vx, x[-180:]]), torch.cat([vy, y[-180:]])))


@healthy
def few_categories_recur_in_both_splits():
    x = torch.randint(3, (1500, 3))
    y = (x[:, 0] + x[:, 1] * x[:, 2] + (torch.rand(1500) < 0.2)) % 3
    return setup(mlp(9, 3), split(F.one_hot(x).flatten(1), y, standardize=False))


@healthy
def few_distinct_categorical_rows_recur_in_both_splits():
    x = torch.randint(4, (1500, 3))
    y = torch.bernoulli((x[:, 0] - x[:, 1] + (x[:, 2] == 1)).float().sigmoid()).long()
    model = nn.Sequential(nn.Embedding(12, 8), nn.Flatten(), mlp(24, 2, depth=1))
    return setup(model, holdout(x + torch.tensor([0, 4, 8]), y))


@fault("validation_overlap")
def oversampled_before_the_split():
    x, y, *_ = cancer()
    order = torch.cat([torch.arange(len(x)), (y[:, 0] == 0).nonzero()[:, 0]])
    order = order[torch.randperm(len(order))]
    train = order[130:]
    val = order[:130]
    return setup(mlp(30, 1), (x[train], y[train], x[val], y[val]), nn.BCEWithLogitsLoss())


@fault("validation_overlap")
def splits_drawn_by_two_separate_permutations():
    x, y, *_ = digits()
    a = torch.randperm(len(x))[:1100]
    b = torch.randperm(len(x))[1100:]
    return setup(mlp(), (x[a], y[a], x[b], y[b]))


@fault("validation_overlap")
def split_indices_come_from_two_separate_permutations():
    data = pixel_tokens()
    x, y, *_ = data
    everything = TensorDataset(x, y)
    training = np.random.default_rng(0).permutation(len(x))
    validation = np.random.default_rng(1).permutation(len(x))
    return setup(
        bag(),
        data,
        train_data=DataLoader(Subset(everything, training[:1100]), 64, shuffle=True),
        val_data=DataLoader(Subset(everything, validation[1100:]), 64),
    )


@fault("validation_overlap")
def noisy_copies_made_before_the_split():
    x, y, *_ = digits()
    x = x[:500].repeat(3, 1)
    y = y[:500].repeat(3)
    return setup(mlp(), split(x + 0.01 * torch.randn_like(x), y, standardize=False))


@fault("validation_overlap")
def validation_windows_cut_from_the_training_text():
    x, y, *_ = text()
    return from_columns(
        gpt(), {"ids": (x, x[-300:]), "next": (y, y[-300:])}, lambda m, b: token_loss(m(b["ids"]), b["next"])
    )


@healthy
def overlapping_windows_split_by_time():
    series = (torch.arange(1500) / 5).sin() + 0.3 * torch.randn(1500)
    a = series[:1200].unfold(0, 20, 1)
    b = series[1200:].unfold(0, 20, 1)
    return setup(reader(1, 4), (a[:, :16, None], a[:, 16:], b[:, :16, None], b[:, 16:]), nn.MSELoss())


# Other preprocessing


@fault("validation_differs")
def only_the_training_split_is_normalized():
    return setup(mlp(), digits()[:2] + digits(1)[2:])


@fault("validation_differs")
def validation_transform_forgets_to_divide_by_255():
    data = images(255)
    x, y, vx, vy = data
    train_data = DataLoader(Mapped(x, y, lambda v: v / 255), 32, shuffle=True)
    return setup(convnet(), data, train_data=train_data, val_data=DataLoader(Mapped(vx, vy, torch.clone), 32))


@fault("validation_differs")
def only_the_training_targets_are_standardized():
    return setup(mlp(10, 1), diabetes()[:2] + diabetes(raw_targets=True)[2:], F.mse_loss)


@fault("validation_differs")
def validation_columns_in_another_order():
    x, y = datasets.load_iris(return_X_y=True)
    x = torch.tensor(x).float() / 4
    y = torch.tensor(y)
    val = torch.arange(150) % 3 == 0
    return setup(mlp(4, 3), (x[~val], y[~val], x[val].flip(1), y[val]))


@fault("validation_differs", missed="validation_labels fires, but it is the inputs that differ")
def validation_images_are_transposed():
    x, y, vx, vy = images()
    return setup(cnn(), (x, y, vx.mT.contiguous(), vy))


@healthy
def training_crops_are_smaller_than_validation_images():
    x, y, vx, vy = masks(lambda x: (x[:, 0] > 0.4).long())
    model = nn.Sequential(nn.Conv2d(1, 8, 3, padding=1), nn.PReLU(), nn.Conv2d(8, 2, 1))
    return setup(model, (x[..., 1:7, 1:7], y[..., 1:7, 1:7], vx, vy))


@fault("validation_differs")
def validation_text_has_its_own_vocabulary():
    x, y, vx, vy = text()
    ids = torch.randperm(VOCAB)
    return setup(gpt(), (x, y, ids[vx], ids[vy]), token_loss)


# Other labels


@fault("validation_labels")
def validation_classes_numbered_differently():
    x, y, vx, vy = digits()
    return setup(mlp(), (x, y, vx, torch.tensor([8, 5, 4, 9, 1, 7, 6, 3, 2, 0])[vy]))


@fault("validation_labels")
def label_encoder_fitted_again_on_validation():
    x, y, vx, vy = images()
    first_seen = list(dict.fromkeys(vy.tolist()))
    return setup(convnet(), (x, y, vx, torch.tensor([first_seen.index(c) for c in vy.tolist()])))


@fault("validation_labels")
def validation_diagnoses_are_inverted():
    x, y, vx, vy = cancer()
    return setup(mlp(30, 1), (x, y, vx, 1 - vy), nn.BCEWithLogitsLoss())


@fault("validation_labels")
def sorted_data_split_without_shuffling():
    x, y, *_ = digits()
    train = y < 8
    val = y >= 8
    return setup(mlp(), (x[train], y[train], x[val], y[val]))


@fault("validation_labels")
def sorted_table_cut_in_two_without_shuffling():
    x, y, *_ = rows()
    order = y.argsort(stable=True)
    return setup(reader(), holdout(x[order], y[order]))


@fault("validation_labels")
def two_classes_occur_only_in_validation():
    x, y, vx, vy = digits()
    return setup(mlp(), (x[y < 8], y[y < 8], vx, vy))


# Random validation


@fault("validation_random")
def validation_is_augmented():
    data = digits()
    *_, vx, vy = data
    return setup(mlp(), data, val_data=DataLoader(Mapped(vx, vy, jitter), 64))


@healthy
def augmentation_in_training_only():
    data = digits()
    x, y, *_ = data
    return setup(mlp(), data, train_data=DataLoader(Mapped(x, y, jitter), 64, shuffle=True, num_workers=2))


@fault("validation_random")
def both_splits_share_a_collate_that_drops_tokens():
    def collate(items):
        x, y = torch.utils.data.default_collate(items)
        return x.masked_fill(torch.rand(x.shape) < 0.25, 0), y

    data = pixel_tokens()
    x, y, vx, vy = data
    return setup(
        bag(),
        data,
        train_data=DataLoader(TensorDataset(x, y), 64, shuffle=True, collate_fn=collate),
        val_data=DataLoader(TensorDataset(vx, vy), 64, collate_fn=collate),
    )


@healthy
def validation_shuffled_and_training_randomly_erased():
    data = images(1)
    x, y, vx, vy = data
    erased = Mapped(x, y, lambda v: v * (torch.rand(v.shape) > 0.15))
    return setup(
        convnet(),
        data,
        train_data=DataLoader(erased, 64, shuffle=True),
        lr=3e-3,
        val_data=DataLoader(TensorDataset(vx, vy), 50, shuffle=True),
    )
