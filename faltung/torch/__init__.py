"""PyTorch's convolutions on Faltung's kernels. docs/pytorch.md describes them."""

from faltung.torch.functional import conv1d, conv2d, conv3d, conv_transpose1d, conv_transpose2d, conv_transpose3d
from faltung.torch.models import Report, accelerate, tune

__all__ = [
    "Report",
    "accelerate",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "tune",
]
