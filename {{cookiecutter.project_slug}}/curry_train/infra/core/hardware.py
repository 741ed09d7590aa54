"""What a device is called, and why torch cannot use a GPU that the machine has."""

import os
import platform
import shutil
import subprocess

import torch

INSTALL_HELP = "see 'Installing for your hardware' in docs/scale.md"
DRIVER_TIMEOUT_SECONDS = 10  # a broken driver can hang its own tool


def device_label(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device)})"
    return str(device)


def failure_to_compute(device: torch.device) -> str | None:
    """torch calls a GPU available even if it has no kernels for it, as for one that is too old."""
    try:
        torch.ones(1, device=device).add(1).item()
    except RuntimeError as failure:
        reason, _, _ = str(failure).partition("\n")
        return f"torch {torch.__version__} cannot compute on {device} ({reason}); {INSTALL_HELP}"
    return None


def unseen_gpu() -> str | None:
    """For a machine on which torch finds no GPU: the one that is there, and the likely reason."""
    name = _nvidia_gpu()
    if name and torch.version.cuda is None:
        reason = "is built without CUDA"
    elif name:
        reason = f"needs a driver for CUDA {torch.version.cuda}"
    elif platform.system() == "Darwin" and platform.machine() == "arm64":
        name = "an Apple GPU"
        reason = "needs a newer macOS" if torch.backends.mps.is_built() else "is built without MPS"
    else:
        return None
    return f"this machine has {name}, but torch {torch.__version__} cannot use it: it {reason}; {INSTALL_HELP}"


def _nvidia_gpu() -> str | None:
    """As the driver names it. One that the user or a scheduler has hidden does not count."""
    tool = shutil.which("nvidia-smi")
    if tool is None or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles"):
        return None
    command = [tool, "--query-gpu=name", "--format=csv,noheader"]
    try:
        answer = subprocess.run(command, capture_output=True, check=True, timeout=DRIVER_TIMEOUT_SECONDS)
    except (OSError, subprocess.SubprocessError):
        return None
    first, _, _ = answer.stdout.decode(errors="replace").partition("\n")
    return first.strip() or None
