import copy

import pytest
import torch
import torch.nn.functional as F
from setups import Net, cnn, digits, images, mlp, rows, setup, trained_mlp
from starting import changed, marked, start, values, watched_and_lone
from torch import nn

from curry_train.infra.init import initialize


def distil(model, batch):
    scores = model.student(batch[0])
    return F.cross_entropy(scores, batch[1]) + F.mse_loss(scores, model.teacher(batch[0]).detach())


def by_loading(student):
    teacher = cnn()
    teacher.load_state_dict(student.state_dict())
    return teacher


@watched_and_lone
@pytest.mark.parametrize("strategy", ["auto", "xavier"])
@pytest.mark.parametrize("frozen", [True, False])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, by_loading])
def test_a_teacher_stays_equal_to_its_student(building, strategy, frozen, duplicate):
    with building():
        student = cnn()
        model = Net(None, teacher=duplicate(student).requires_grad_(not frozen), student=student)
    before = values(student)
    start(setup(model, images(), step=distil), strategy)
    assert "0.weight" in changed(student, before)
    assert not changed(model.teacher, values(student))
    assert not marked(model)


def test_copies_stay_equal_without_data():
    model = nn.ModuleDict({"student": mlp()})
    model["average"] = torch.optim.swa_utils.AveragedModel(model["student"])
    initialize(model, "kaiming")
    assert not model["student"][0].bias.any()
    assert not changed(model["average"].module, values(model["student"]))


def test_a_teacher_that_only_the_step_holds_stays_equal():
    student = mlp()
    pair = Net(None, student=student, teacher=copy.deepcopy(student).requires_grad_(False))
    before = values(student)
    start(setup(student, digits(), step=lambda _, batch: distil(pair, batch)))
    assert changed(student, before)
    assert not changed(pair.teacher, values(student))


def test_a_trained_teacher_stays_when_its_student_starts_anew():
    model = Net(None, student=trained_mlp(), teacher=trained_mlp().requires_grad_(False))
    before = values(model)
    start(setup(model, digits(), step=distil), fresh=["student"])
    assert changed(model, before) == {name for name in before if name.startswith("student")}


@watched_and_lone
def test_cloned_blocks_are_drawn_apart_and_the_teachers_follow_them(building):
    with building():
        blocks = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True), 2)
        student = nn.Sequential(nn.Linear(8, 16), blocks, nn.Flatten(), nn.Linear(128, 10))
        model = Net(None, student=student, teacher=copy.deepcopy(student).requires_grad_(False))
    start(setup(model, rows(), step=distil))
    assert not blocks.layers[0].linear1.weight.equal(blocks.layers[1].linear1.weight)
    assert not changed(model.teacher, values(student))
