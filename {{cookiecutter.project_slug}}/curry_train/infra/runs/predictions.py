"""Writing predictions without destroying anything else."""

import hashlib
import json
from pathlib import Path

from ..core.errors import UserError
from ..core.safe_files import replacing, write_text

LEDGER = ".predictions.json"  # in the output's folder: the checksum of each file that predict wrote there


def require_replaceable(path: Path) -> None:
    """Only earlier predictions may be replaced unasked, and only if nobody has edited them since."""
    if path.exists() and _ledger(path).get(path.name) != _digest(path):
        raise UserError(f"{path} exists, and holds more than earlier predictions; pass overwrite=true to replace it")


def write_predictions(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        file.write(content)
    write_text(path.with_name(LEDGER), json.dumps(_ledger(path) | {path.name: _digest(path)}, indent=1))


def _ledger(path: Path) -> dict[str, str]:
    ledger = path.with_name(LEDGER)
    return json.loads(ledger.read_bytes()) if ledger.exists() else {}


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
