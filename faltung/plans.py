"""How to compute a problem, as data, and the description of the device that it is planned for."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from faltung.problem import DType, Problem

WORKSPACE = "workspace"
"""The name of the scratch buffer. Its contents are undefined when a plan starts."""
PACKED = "packed"
"""The name of a second one, for what launches make of the weights alone. A reused plan may keep it."""


@dataclass(frozen=True)
class DeviceInfo:
    """All that a solver may know of a device."""

    name: str
    driver: str
    is_cpu: bool
    compute_units: int
    clock_mhz: int
    max_group_size: int
    local_bytes: int
    memory_bytes: int
    max_buffer_bytes: int
    workspace_limit: int
    vector_width: int = 1  # floats in a register of a CPU
    has_float64: bool = True
    prefetches: bool = False  # its compiler takes __builtin_prefetch
    features: frozenset[str] = frozenset()  # the vendor paths whose probe gave the right answer
    keeps_weights: bool = False  # the caller packs them once, for many runs
    wide_indices: bool = False  # index in 64 bits at every size
    tiled_like: Problem | None = None  # the layer at another size, whose tiles are compiled, and are to be kept

    @property
    def afresh(self) -> "DeviceInfo":
        """The device with no tiles to keep."""
        return replace(self, tiled_like=None)

    def limited(self, workspace_limit: int | None) -> "DeviceInfo":
        """The device with at most this many bytes of workspace."""
        if workspace_limit is None:
            return self
        return replace(self, workspace_limit=min(self.workspace_limit, workspace_limit))


@dataclass(frozen=True)
class TensorMap:
    """The recipe for a descriptor of NVIDIA's tensor copy engine, less the address. Axes are innermost first."""

    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements, of every axis but the first
    box: tuple[int, ...]  # what one copy moves: an extent per axis, or (channels, pixels) in im2col mode
    corners: tuple[tuple[int, int], ...] = ()  # im2col mode: per spatial axis, the lower and upper corner
    steps: tuple[int, ...] = ()  # im2col mode: per spatial axis, the distance from one pixel to the next


@dataclass(frozen=True)
class TensorMaps:
    """A buffer with `copies` sets of 128-byte descriptors, in which the kernel sets the addresses.

    Where a launch has it twice, the first is the templates. A launcher may then pass scratch for the second.
    """

    recipes: tuple[TensorMap, ...]
    copies: int


@dataclass(frozen=True)
class Launch:
    """One kernel over a one-dimensional range. Its parameters are the buffers, then `const Sizes sizes`.

    `defines` and `sizes` both become macros. A size expands to a field of that last argument, so that one program
    serves many shapes, unless the launch is pinned. A size of 0 or 1 is a constant too, unless its name ends in one of
    `varying`.
    """

    kernel: str
    source: str  # OpenCL C, which may include the headers of faltung/kernels
    buffers: tuple[str | TensorMaps | None, ...]  # None is a null pointer
    groups: int
    group_size: int
    defines: Mapping[str, int | str] = field(default_factory=dict)
    sizes: Mapping[str, int | float] = field(default_factory=dict)
    pinned: bool = False
    varying: tuple[str, ...] = ()
    weights_only: bool = False  # reads w alone, and writes PACKED
    only_rounds: bool = False  # it alone writes a weight gradient, from float32 sums, and can do so in any type


@dataclass(frozen=True)
class Plan:
    """Launches that run one after the other."""

    launches: tuple[Launch, ...]
    workspace_bytes: int = 0  # both scratch buffers together
    packed_bytes: int = 0

    @property
    def scratch_bytes(self) -> dict[str, int]:
        """The size of each scratch buffer that is used."""
        sizes = {WORKSPACE: self.workspace_bytes - self.packed_bytes, PACKED: self.packed_bytes}
        return {name: size for name, size in sizes.items() if size}

    def unrounded(self) -> "Plan | None":
        """The plan that writes a 16-bit weight gradient's sums as float32 instead, if its last launch can."""
        if not self.launches or not (last := self.launches[-1]).only_rounds:
            return None
        return replace(
            self, launches=(*self.launches[:-1], replace(last, defines={**last.defines, "OUT_TYPE": "float32"}))
        )

    def pin(self) -> "Plan":
        """The plan with every size compiled in."""
        return replace(self, launches=tuple(replace(launch, pinned=True) for launch in self.launches))
