"""The digits starter, and the way that the starters set examples aside."""

import gzip
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from curry_train.infra.task import UserError
from curry_train.tasks.digits import DATA, MLP, Digits
from curry_train.tasks.holdout import stratified_parts

LINES = gzip.decompress(DATA.read_bytes()).decode().splitlines()[:3]  # the digits 0, 1 and 2
UNLABELLED = [line.rpartition(",")[0] for line in LINES]


def save(lines, end="\n"):
    Path("data.csv").write_bytes("".join(line + end for line in lines).encode())
    return Path("data.csv")


@pytest.mark.parametrize(("test", "sizes"), [(0, [1437, 360]), (0.2, [1150, 288, 359])])
def test_the_sizes_of_the_parts(test, sizes):
    task = Digits(test=test)
    task.facts = {}
    assert [len(part) for part in task.read()] == sizes


@given(st.lists(st.integers(0, 59), max_size=40), st.floats(0.05, 0.5), st.integers(0, 2))
def test_the_parts_are_disjoint_and_the_test_part_is_stratified_whatever_the_fold(copies, share, fold):
    groups = np.array([*range(60), *copies])
    parts = stratified_parts(groups % 3, groups, fold, 3, share)
    assert (sum(parts) == 1).all()
    assert sum(len(set(groups[part])) for part in parts) == 60
    assert np.ptp(np.bincount(np.unique(groups[parts[2]]) % 3, minlength=3)) <= 1
    assert np.array_equal(parts[2], stratified_parts(groups % 3, groups, 0, 3, share)[2])


def test_another_file_is_read_with_its_labels():
    images, labels = (
        Digits().read_labelled(save(["\ufeff" + LINES[0], "", LINES[1].replace(",", ";"), LINES[2]], "\r\n")).tensors
    )
    assert labels.tolist() == [0, 1, 2]
    assert (images.shape, images.min(), images.max()) == ((3, 1, 8, 8), -1, 1)


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ([], "empty"),
        (UNLABELLED, "no labels"),
        ([UNLABELLED[0] + ",12"], "label 12"),
        (["1,2,3"], "hold 3 numbers"),
        (["255" + LINES[0][1:]], "one is 255"),
        (["a,b", *LINES], "no header"),
    ],
)
def test_what_cannot_be_read_is_named(lines, cause):
    with pytest.raises(UserError, match=cause):
        Digits().read_labelled(save(lines))


def test_the_output_is_in_the_format_that_its_suffix_names():
    model = MLP(64, 10, width=8).eval()
    as_csv = Digits().predict(model, save(UNLABELLED))
    assert len(as_csv.splitlines()) == 4
    assert Digits().predict_file(model, save(LINES), ".tsv").decode() == as_csv.replace(",", "\t")
    with pytest.raises(UserError, match=r"cannot write a \.xlsx file"):
        Digits().predict_file(model, save(LINES), ".xlsx")
