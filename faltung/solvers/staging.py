"""How a tensor's share of a tile lies in local memory for tensor cores: the host's half of kernels/staging.h."""

import functools
import math
from dataclasses import dataclass

from faltung.kernels.macros import ceil_div, round_up
from faltung.problem import Tensor
from faltung.problem.tensor import CHANNEL, GROUP, WIDTH

_DECODING = 30  # instructions that a work-item spends on finding its place
_BYTES_A_CLOCK = 64  # from the cache to one multiprocessor


@functools.lru_cache(maxsize=4096)
def rows_at_once(across: int, rows: int, row_cost: int, team_size: int) -> tuple[int, int]:
    """The instructions of a work-item, and the rows that a team should take side by side, of `across` pieces each."""
    return min(
        (ceil_div(across * down, team_size) * (_DECODING + ceil_div(rows, down) * row_cost), down)
        for down in range(1, min(rows, max(2 * team_size // across, 3)) + 1)
    )


@dataclass(frozen=True)
class Source:
    """How a tensor can be read. Its patches start `lead` pixels into an aligned vector."""

    padded: int
    channels: int
    all_channels: int
    copied: int
    vector: int
    lead: int
    channels_last: bool

    @classmethod
    def of(cls, tensor: Tensor, padded: int, corner: int, step: int) -> "Source":
        """For patches that start at `corner`, and multiples of `step` later."""
        channels = tensor.shape[CHANNEL]
        copied = next((count for count in (8, 4, 2) if count <= padded and tensor.is_aligned([CHANNEL], count)), 0)
        is_dense = channels <= 4 and tensor.shape[GROUP] == 1 and tensor.strides[CHANNEL] == 1 and not copied
        axes = [CHANNEL, WIDTH] if is_dense and tensor.strides[WIDTH] == channels else [WIDTH]
        counts = [count for count in (4, 2) if math.gcd(step, tensor.shape[WIDTH]) % count == 0]
        vector = next((count for count in counts if tensor.is_aligned(axes, count)), 1)
        is_last = tensor.channels_last if vector == 1 else CHANNEL in axes
        return cls(padded, channels, channels * tensor.shape[GROUP], copied, vector, corner % vector, is_last)


@dataclass(frozen=True)
class Patch:
    """The names are those of staging.h. The costs are in clocks of a multiprocessor."""

    source: Source
    layout: dict[str, int]
    loading: float
    issuing: float
    writing: float
    waits: int  # for memory, one after the other, that a warp cannot put off

    def defines(self, name: str) -> dict[str, int]:
        return {f"{name}_{field}".upper(): value for field, value in {**vars(self.source), **self.layout}.items()}


def patch_of(source: Source, groups: int, extents: list[int], step: int | None, team_size: int, buffers: int) -> Patch:
    """A patch of the image has the `step` between its pixels' rows. Without one, it lies in bands."""
    (depth, rows, columns), channels = extents, groups * source.padded
    swizzled = source.copied == 8 or not step
    pixel_pitch = 2 * channels | 16 * (source.padded > 4 and not source.channels_last and not swizzled)
    row_pitch = round_up(columns * pixel_pitch, 128 if swizzled else 32)
    plane_pitch = rows * row_pitch + (0 if swizzled else 16 * ceil_div(rows, step or 1))
    layout = dict(step=step or 1, pixel_pitch=pixel_pitch, row_pitch=row_pitch, swizzled=swizzled, in_bands=not step)

    run, down, nbytes = source.copied or min(source.padded, 8), 1, buffers * depth * plane_pitch
    loads, chunks = min(run, source.channels), math.prod(extents) * ceil_div(channels, 8)
    is_part = source.channels_last and channels < source.all_channels  # of a pixel, so that lines are part used
    if source.vector > 1:
        pieces = depth * rows * ceil_div(source.lead + columns, source.vector) * channels // run
        turns, writing = ceil_div(pieces, team_size), pieces * (source.vector * 0.4 + loads / 8)
        instructions = turns * (buffers * _DECODING + 4 * loads + (3 + loads) * source.vector)
        waits = ceil_div(turns, 3) if buffers == 1 else 0
        if buffers == 2:
            nbytes = depth * plane_pitch + round_up(2 * pieces * loads * source.vector, 16)
    else:
        row_cost = depth * (6 if source.copied else 6 + 3 * loads)
        across = round_up(columns * channels // run, 8 if source.copied == 8 else 1)
        instructions, down = rows_at_once(across, rows, row_cost, team_size)
        waits = 0 if source.copied else ceil_div(instructions, 150)
        writing = chunks * max(0.2 if source.copied else 0.5, 5 / channels * is_part)
    used = 2 * math.prod(extents) * min(channels, source.all_channels) * (1 + 12 / channels * is_part)
    layout |= dict(
        depth=depth, rows=rows, columns=columns, plane_pitch=plane_pitch, down=down, bytes=round_up(nbytes, 128)
    )
    return Patch(source, layout, used / _BYTES_A_CLOCK, instructions * team_size / 128, writing, waits)
