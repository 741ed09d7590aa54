"""The values in the training data: their scale, and those that are missing."""

import math

import torch
import torch.nn.functional as F
from registry import fault, healthy
from setups import (
    Mapped,
    Net,
    cancer,
    classify,
    cnn,
    convnet,
    diabetes,
    digits,
    factorizer,
    friedman,
    holdout,
    images,
    keyed,
    mlp,
    ratings,
    reader,
    row_transformer,
    rows,
    setup,
    split,
    wine,
    with_inputs,
    with_targets,
)
from sklearn import datasets
from torch import nn
from torch.utils.data import DataLoader

# Too large


@fault("input_scale")
def pixels_left_at_255():
    return setup(mlp(), digits(255))


@healthy
def pixels_between_zero_and_one():
    return setup(mlp(), digits(1))


@healthy
def raw_pixels_into_batch_norm():
    return setup(cnn(), images(255))


@healthy
def byte_images_scaled_inside_the_model():
    model = Net(lambda m, x: m.net(x.float() / 127.5 - 1), net=convnet())
    return setup(model, with_inputs(images(255), lambda x: x.to(torch.uint8)))


@healthy
def byte_images_in_channels_last_order():
    x, y, vx, vy = digits(255, (8, 8, 1))
    model = Net(lambda m, x: m.net(x.permute(0, 3, 1, 2) / 127.5 - 1), net=cnn(lambda c: nn.GroupNorm(4, c)))
    return setup(model, (x.byte(), y, vx.byte(), vy))


@fault("input_scale")
def sixteen_bit_samples_fed_to_an_lstm():
    data = with_inputs(rows(), lambda x: (x * 8000).to(torch.int16))
    return keyed(reader(cell=nn.LSTM), data, lambda m, b: F.cross_entropy(m(b["x"].float()), b["y"]))


@fault("input_scale")
def wine_measurements_in_their_own_units():
    return setup(mlp(13, 3), wine(standardize=False))


@healthy
def raw_measurements_standardized_by_the_model():
    x, y = datasets.load_breast_cancer(return_X_y=True)
    data = split(x, y, standardize=False)
    model = Net(lambda m, x: m.net((x - m.mean) / m.std), net=mlp(30, 2))
    model.register_buffer("mean", data[0].mean(0))
    model.register_buffer("std", data[0].std(0))
    return setup(model, data)


@fault("input_scale")
def one_column_holds_timestamps():
    x, y, vx, vy = cancer()
    x, vx = (torch.cat([t, 1.7e9 + 3e7 * torch.rand(len(t), 1)], 1) for t in (x, vx))
    return setup(mlp(31, 1), (x, y, vx, vy), nn.BCEWithLogitsLoss())


@fault("input_scale")
def one_timestamp_column_among_standardized_features():
    data = with_inputs(friedman(), lambda x: torch.cat([x, 1.7e9 + 3e7 * torch.rand(len(x), 1)], 1))
    return setup(mlp(11, 1), data, F.huber_loss)


@healthy
def category_ids_stored_in_a_float_column():
    x = torch.randn(2000, 5)
    shop = torch.randint(400, (2000, 1))
    model = Net(
        lambda m, x: m.net(torch.cat([x[:, 1:], m.shops(x[:, 0].long())], 1)), shops=nn.Embedding(400, 4), net=mlp(9, 1)
    )
    y = 0.6 * (x[:, :1] * x[:, 1:2] + x[:, 2:3] + shop % 2 - 0.5)
    return setup(model, holdout(torch.cat([shop, x], 1), y), nn.MSELoss())


@fault("input_scale")
def missing_values_coded_as_minus_9999():
    data = cancer()
    data[0][::25, 3] = data[2][::25, 3] = -9999.0
    return setup(mlp(30, 1), data, nn.BCEWithLogitsLoss())


# Too small


@fault("input_scale")
def pixels_divided_by_255_twice():
    return setup(mlp(), digits(1 / 255))


@fault("input_scale")
def byte_statistics_applied_to_unit_pixels():
    x, y, vx, vy = digits(1)
    return setup(mlp(), ((x - 123.7) / 58.4, y, (vx - 123.7) / 58.4, vy))


@fault("input_scale")
def unit_pixels_normalized_with_byte_statistics():
    return keyed(convnet(), with_inputs(images(1), lambda x: (x - 123.7) / 58.4), classify)


# Inputs that are not finite


@fault("data_not_finite")
def one_example_holds_nan():
    data = digits()
    data[0][1000, 5] = torch.nan
    return setup(mlp(), data)


@healthy
def missing_features_imputed_by_the_model():
    x, y, vx, vy = cancer()
    x, vx = (t.masked_fill(torch.rand_like(t) < 0.05, torch.nan) for t in (x, vx))
    model = Net(lambda m, x: m.net(torch.cat([x.nan_to_num(), x.isnan()], 1)), net=mlp(60, 1))
    return setup(model, (x, y, vx, vy), nn.BCEWithLogitsLoss())


@fault("data_not_finite")
def blank_columns_divided_by_their_zero_spread():
    x, y, vx, vy = digits(16)
    return setup(mlp(), ((x - x.mean(0)) / x.std(0), y, (vx - x.mean(0)) / x.std(0), vy))


@fault("data_not_finite")
def blank_image_scaled_by_its_own_maximum():
    data = images(16)
    x, y, *_ = data
    x[900] = 0
    scaled = Mapped(x, y, lambda v: v / v.max())
    return setup(cnn(), (x, y, data[2] / 16, data[3]), train_data=DataLoader(scaled, 64, shuffle=True))


@fault("data_not_finite")
def logarithm_of_a_column_with_a_few_zeros():
    x, y, vx, vy = cancer()
    x[[170, 401], 6] = -math.inf
    return setup(mlp(30, 1), (x, y, vx, vy), nn.BCEWithLogitsLoss())


@fault("data_not_finite")
def log_of_a_few_zero_readings():
    x, y, vx, vy = with_inputs(rows(), torch.exp)
    x[[311, 1207], 3, 4] = 0.0
    return keyed(row_transformer(), (x.log(), y, vx.log(), vy), classify)


@healthy
def missing_features_are_nan_and_imputed_by_the_model():
    data = with_inputs(friedman(), lambda x: x.masked_fill(torch.rand(x.shape) < 0.05, torch.nan))
    model = Net(lambda m, x: m.net(torch.cat([x.nan_to_num(), x.isnan().float()], 1)), net=mlp(20, 1))
    return setup(model, data, F.mse_loss)


# Targets that are not finite


@fault("data_not_finite")
def missing_targets_masked_after_the_square():
    x, y, vx, vy = diabetes()
    y[::7] = torch.nan
    return setup(mlp(10, 1), (x, y, vx, vy), lambda out, y: (out - y).square().nanmean())


@healthy
def missing_targets_dropped_before_the_loss():
    x, y, vx, vy = diabetes()
    y[::5] = vy[::5] = torch.nan
    return setup(mlp(10, 1), (x, y, vx, vy), lambda out, y: F.mse_loss(out[~y.isnan()], y[~y.isnan()]))


@fault("data_not_finite")
def a_few_ratings_are_missing():
    data = ratings()
    data[1][[700, 1500, 2100]] = torch.nan
    return setup(factorizer(), data, F.mse_loss, lr=1e-2)


@healthy
def missing_targets_are_nan_and_indexed_away():
    data = with_targets(friedman(), lambda y: torch.cat([y, y.abs() - 0.8], 1))
    data = with_targets(data, lambda y: y.masked_fill(torch.rand(y.shape) < 0.2, torch.nan))
    return setup(mlp(10, 2), data, lambda out, y: F.mse_loss(out[~y.isnan()], y[~y.isnan()]))


@fault("data_not_finite")
def one_validation_target_is_infinite():
    data = diabetes()
    data[3][70] = -torch.inf
    return setup(mlp(10, 1), data, F.huber_loss)
