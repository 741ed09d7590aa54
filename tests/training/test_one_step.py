"""Init, preflight, training and validation all run the same step, in the same modes and precision."""

import copy
import sys
from pathlib import Path

import cpu_torchvision  # noqa: F401
import pytest
import torch
from helpers import Toy, run
from torch import nn

from curry_train.infra.core.modes import enter_training


def test_every_call_of_the_task_is_under_autocast(monkeypatch):
    forward = Toy.forward

    def note_who_calls(task, model, batch):
        assert torch.is_autocast_enabled("cpu")
        frame = sys._getframe()
        while frame := frame.f_back:
            Path(frame.f_code.co_name).touch()  # preflight would put a list back as it was
        return forward(task, model, batch)

    monkeypatch.setattr(Toy, "forward", note_who_calls)
    run("trainer.precision=bf16")
    assert {"initialize", "preflight", "train_step", "validate"} <= {path.name for path in Path().iterdir()}


def loaded():
    """As `from_pretrained` leaves a model."""
    return nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(6), nn.Tanh(), nn.Dropout(0.1)).eval()


def backbone_and_head():
    return nn.Sequential(loaded(), nn.Linear(16, 3))


def test_a_wrapper_around_a_loaded_model_trains_with_its_dropout_on(monkeypatch):
    modes = []
    monkeypatch.setattr(Toy, "after_step", lambda _, model, step: modes.append(model[0][3].training))
    run(model="test_one_step.backbone_and_head")
    assert modes == [True] * 40


def test_peft_trains_with_its_base_models_dropout_on():
    import peft
    import transformers

    base = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_embd=16, n_head=2, vocab_size=50)).eval()
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, fan_in_fan_out=True))
    enter_training(model)
    assert all(module.training for module in model.modules())


def freeze_the_norm(model):
    model[0][1].requires_grad_(False)


def single_out_the_norm(model):
    model.train()
    model[0][1].eval()


@pytest.mark.parametrize("on_purpose", [freeze_the_norm, single_out_the_norm])
def test_a_norm_can_be_kept_in_eval_mode(on_purpose):
    model = backbone_and_head()
    on_purpose(model)
    enter_training(model)
    assert [module for module in model.modules() if not module.training] == [model[0][1]]


def test_a_frozen_teacher_stays_in_eval_mode():
    student = loaded()
    model = nn.ModuleList([student, copy.deepcopy(student).requires_grad_(False)])
    enter_training(model)
    assert [part[3].training for part in model] == [True, False]


def test_a_hand_written_norm_can_be_singled_out_too():
    class Centre(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("average", torch.zeros(4))

    model = nn.Sequential(nn.Linear(4, 4), Centre().eval())
    enter_training(model)
    assert [part.training for part in model] == [True, False]
