"""What happens to a sum before it is stored."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from faltung.errors import ArgumentError
from faltung.problem.tensor import Tensor

# Each activation with the defaults of its parameters. docs/api.md has the formulas.
ACTIVATIONS: dict[str, tuple[float, ...]] = {
    "identity": (),
    "relu": (),
    "leaky_relu": (0.01,),
    "clipped_relu": (6.0,),
    "elu": (1.0,),
    "silu": (),
    "gelu": (),
    "sigmoid": (),
    "tanh": (1.0, 1.0),
    "hardswish": (),
    "softplus": (),
    "abs": (),
    "power": (0.0, 1.0, 1.0),
}


@dataclass(frozen=True)
class Epilogue:
    """result = activation(alpha * scale * sum + bias + beta * residual), rounded or saturated once, last.

    The tensors have the result's shape; `scale` and `bias` are broadcast to it with zero strides.
    """

    alpha: float = 1.0
    scale: Tensor | None = None
    bias: Tensor | None = None
    residual: Tensor | None = None
    beta: float = 1.0
    activation: str = "identity"
    activation_args: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        if self.activation not in ACTIVATIONS:
            raise ArgumentError(f"activation is {self.activation!r}. Use one of {', '.join(ACTIVATIONS)}.")
        if not (math.isfinite(self.alpha) and math.isfinite(self.beta)):
            raise ArgumentError(f"alpha is {self.alpha} and beta is {self.beta}, but both must be finite.")
        defaults, given = ACTIVATIONS[self.activation], self.activation_args
        if len(given) > len(defaults):
            raise ArgumentError(f"activation_args is {given}, but {self.activation} takes {len(defaults)} at most.")
        object.__setattr__(self, "activation_args", (*given, *defaults[len(given) :]))
        if self.beta == 0 or self.residual is None:  # 0 * NaN is NaN, so the residual must go unread
            object.__setattr__(self, "residual", None)
            object.__setattr__(self, "beta", 1.0)

    @property
    def tensors(self) -> dict[str, Tensor]:
        parts = {"scale": self.scale, "bias": self.bias, "residual": self.residual}
        return {name: tensor for name, tensor in parts.items() if tensor is not None}

    @property
    def parts(self) -> tuple[str, ...]:
        """The names of the parts in use; none for a plain convolution."""
        alpha = ["alpha"] if self.alpha != 1 else []
        activation = [self.activation] if self.activation != "identity" else []
        return (*alpha, *self.tensors, *activation)

    def with_plain_scalars(self, alpha: float = 2.0) -> "Epilogue":
        """The epilogue that takes the same kernels, with this alpha if it has one, and defaults for the rest."""
        return replace(self, alpha=1.0 if self.alpha == 1 else alpha, beta=1.0, activation_args=())

    def viewed(self, view: Callable[[Tensor], Tensor]) -> "Epilogue":
        """The epilogue for a view of the result."""
        scale, bias, residual = (tensor and view(tensor) for tensor in (self.scale, self.bias, self.residual))
        return replace(self, scale=scale, bias=bias, residual=residual)
