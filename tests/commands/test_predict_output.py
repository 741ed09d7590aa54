"""predict replaces nothing but its own earlier output, unless it is told to."""

from pathlib import Path

import pytest

from curry_train import cli
from curry_train.infra.task import UserError
from curry_train.predict import predict


@pytest.fixture(autouse=True)
def a_run_and_an_input(command):
    command("run_dir=run", "trainer.max_steps=2", "preflight.enabled=false", "wandb.mode=disabled")
    Path("in.csv").write_text(",".join("0" * 64))


@pytest.mark.parametrize("name", ["run/checkpoints/best.pt", "run/config.yaml", "notes.csv"])
def test_another_file_is_not_overwritten(name):
    Path("notes.csv").write_text("prediction,confidence\nmine\n")
    before = Path(name).read_bytes()
    with pytest.raises(UserError, match="overwrite=true"):
        predict("run", "in.csv", name)
    assert Path(name).read_bytes() == before


def test_earlier_predictions_are_replaced_until_someone_edits_them(command):
    output = Path("out/p.csv")
    predict("run", "in.csv", str(output))
    Path("in.csv").write_text(2 * (",".join("0" * 64) + "\n"))
    predict("run", "in.csv", str(output))
    assert len(output.read_text().splitlines()) == 3
    output.write_text(output.read_text() + "checked\n")
    arguments = ["run_dir=run", "input=in.csv", f"output={output}"]
    assert "overwrite=true" in command(*arguments, "overwrite=false", main=lambda: cli.call(predict), ok=False)
    command(*arguments, "overwrite=true", main=lambda: cli.call(predict))
    assert "checked" not in output.read_text()


def test_the_input_is_never_overwritten():
    with pytest.raises(UserError, match="would overwrite"):
        predict("run", "in.csv", "in.csv", overwrite=True)
