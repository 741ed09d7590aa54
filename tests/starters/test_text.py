"""The text starter: from a file to a continued prompt."""

import gzip
import math
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from curry_train.cli import compose
from curry_train.evaluate import evaluate
from curry_train.infra.findings import PreflightError
from curry_train.infra.task import UserError
from curry_train.predict import predict
from curry_train.tasks.text import Decoder, Text, Windows
from curry_train.train import train

WORDS = ["the", "café", "naïve", "river", "stone", "under", "light", "walks", "猫", "🙂", "home.\n"]
TEXT = " ".join(random.Random(0).choices(WORDS, k=3000))
SMALL = ["task=text", "task.context=16", "model.width=32", "model.depth=1", "wandb.mode=disabled"]


def save(text, name="data.txt", encoding="utf-8"):
    Path(name).write_bytes(text.encode(encoding))
    return name


def read(path, **options):
    task = Text(path, **options)
    task.facts = {}
    return task.facts, *task.read()


def test_the_last_tenth_validates_and_no_character_is_lost():
    facts, *parts = read(save(TEXT))
    cut = len(TEXT) * 9 // 10
    assert ["".join(facts["target"][i] for i in part.ids) for part in parts] == [TEXT[:cut], TEXT[cut:]]


@pytest.mark.parametrize("text", ["\ufeff" + TEXT, TEXT.replace("\n", "\r\n")], ids=["BOM", "CRLF"])
def test_the_same_text_saved_another_way_gives_the_same_run(text):
    assert read(save(text))[0] == read(save(TEXT))[0]


def test_another_encoding_needs_its_option():
    with pytest.raises(UserError, match=r"task\.encoding"):
        read(save(TEXT, "wide.txt", "utf-16"))
    assert read("wide.txt", encoding="utf-16")[0] == read(save(TEXT))[0]


def test_what_cannot_be_read_is_named():
    for path in ("nowhere.txt", save("", "empty.txt"), save("too short", "short.txt"), save("a" * 5000, "same.txt")):
        with pytest.raises(UserError, match=path):
            read(path)


@given(st.integers(2, 200), st.integers(1, 40))
def test_each_character_after_the_first_is_a_label_exactly_once(length, context):
    windows = Windows(np.arange(length), context)
    inputs, labels = windows.__getitems__(range(len(windows)))
    assert labels[labels != -100].tolist() == list(range(1, length))
    assert inputs[labels != -100].tolist() == list(range(length - 1))


def test_the_decoder_is_causal_and_ties_its_embeddings():
    model = Decoder(outputs=9, context=6, width=16, depth=2)
    one, other = model(torch.tensor([[1, 2, 3, 4, 5, 6], [1, 2, 3, 8, 7, 0]]))
    torch.testing.assert_close(one[:3], other[:3])
    assert not torch.allclose(one[3], other[3])
    assert model.head.weight is model.embedding.weight


def test_preflight_stops_an_ending_that_repeats_earlier_text():
    with pytest.raises(PreflightError) as caught:
        train(compose(*SMALL, f"task.path={save(TEXT + TEXT[1001:4000])}"))
    [finding] = caught.value.report.findings
    assert finding.check in ("repeated_text", "validation_overlap")


def test_from_a_file_to_a_continued_prompt(capsys):
    path = save(TEXT, "mon récit (2).txt")
    best = train(compose(*SMALL, f"task.path={path}", "run_dir=run", "trainer.max_steps=100"))["best"]
    assert "warning[" not in "".join(capsys.readouterr())
    assert evaluate("run") == pytest.approx(best) and best["val/loss"] < 0.5 * math.log(len(set(TEXT)))

    prompt = "Ω, the river walks under the "  # longer than the context, with unseen characters
    Path(path).unlink()
    predict("run", save(prompt, "prompt.txt"), "out.txt")
    output = Path("out.txt").read_text("utf-8")
    assert output.startswith(prompt) and len(set(output[len(prompt) :].split()) & set(WORDS)) > 4
    with pytest.raises(UserError, match="no prompt"):
        predict("run", save("", "prompt.txt"), "empty.txt")


def test_a_compressed_file_gives_the_same_run():
    Path("data.txt.gz").write_bytes(gzip.compress(TEXT.encode()))
    assert read("data.txt.gz")[0] == read(save(TEXT))[0]


def test_a_test_share_is_the_end_of_the_text():
    facts, *parts = read(save(TEXT[:10_000]), test=0.2)
    texts = ["".join(facts["target"][i] for i in part.ids) for part in parts]
    assert texts == [TEXT[:7200], TEXT[7200:8000], TEXT[8000:10_000]]


def test_another_text_is_read_in_the_stored_alphabet_and_continued_only_as_text():
    task = Text(context=8)
    task.facts = read(save(TEXT))[0]
    alphabet = task.facts["target"]
    assert [alphabet[i] for i in task.read_labelled(Path(save("café 猫"))).ids] == list("café 猫")
    with pytest.raises(UserError, match="'Ω'"):
        task.read_labelled(Path(save("café Ω")))
    with pytest.raises(UserError, match=r"not a \.csv file"):
        task.predict_file(Decoder(len(alphabet), 8, width=8, depth=1), Path("data.txt"), ".csv")
