"""Import this before anything that imports torchvision: timm, transformers, diffusers or Lightning.

PyPI's torchvision cannot load its compiled operators beside a CPU-only torch, and then fails to import.
Declaring the two that it registers at import is enough, since no test calls them.
"""

import torch

SCHEMA = "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor"

try:
    import torchvision  # noqa: F401
except RuntimeError:
    torch.library.define("torchvision::nms", SCHEMA)
    torch.library.define("torchvision::qnms", SCHEMA)
