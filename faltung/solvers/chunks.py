"""Cutting a problem into chunks whose intermediate tensors fit the workspace."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from faltung.kernels.macros import ceil_div, even_size
from faltung.plans import DeviceInfo
from faltung.problem import BACKWARD_DATA, FORWARD, Problem
from faltung.problem.tensor import HEIGHT, ITEM

_ENOUGH_BYTES = {True: 2**27, False: 2**30}  # on a CPU and on a GPU: larger chunks are no faster
_MAX_CHUNKS = 1024  # a limit that allows only smaller ones is not met, and the solver is refused


def _even_ranges(count: int, most: int, multiple: int = 1) -> list[range]:
    size = even_size(count, most, multiple)
    return [range(start, min(start + size, count)) for start in range(0, count, size)]


def _images(problem: Problem, images: range) -> Problem:
    x, y = problem.x.take(ITEM, images), problem.y.take(ITEM, images)
    per_image = problem.direction in (FORWARD, BACKWARD_DATA)
    epilogue = problem.epilogue.viewed(lambda tensor: tensor.take(ITEM, images)) if per_image else problem.epilogue
    return replace(problem, x=x, y=y, epilogue=epilogue)


def _rows(problem: Problem, rows: range) -> Problem:
    depth, height, width = problem.padding
    problem = replace(problem, padding=(depth, height - rows.start * problem.stride[1], width))
    if problem.direction is FORWARD:
        return problem.with_result_view(lambda tensor: tensor.take(HEIGHT, rows))
    return replace(problem, y=problem.y.take(HEIGHT, rows))


@dataclass(frozen=True)
class Chunks:
    """Each is made when it is needed, since an estimate needs only the first."""

    problem: Problem
    images: list[range]
    rows: Sequence[range | None] = (None,)

    def __len__(self) -> int:
        return len(self.images) * len(self.rows)

    def __iter__(self) -> Iterator[Problem]:
        for whole in (_images(self.problem, images) for images in self.images):
            yield from (whole if rows is None else _rows(whole, rows) for rows in self.rows)


def chunks(problem: Problem, device: DeviceInfo, free_bytes: int, band_bytes: int, band_rows: int = 1) -> Chunks:
    """Runs of whole images, or else of bands of one image's y. The first chunk is the largest.

    Chunks of a weight gradient each hold the whole result, and must be added up.
    """
    bands = ceil_div(problem.y.shape[HEIGHT], band_rows)
    fitting = min(free_bytes, _ENOUGH_BYTES[device.is_cpu]) // band_bytes
    fitting = max(fitting, ceil_div(problem.batch * bands, _MAX_CHUNKS))
    if fitting >= bands or problem.direction is BACKWARD_DATA:
        return Chunks(problem, _even_ranges(problem.batch, max(fitting // bands, 1)))
    cuts = _even_ranges(problem.y.shape[HEIGHT], fitting * band_rows, band_rows)
    return Chunks(problem, _even_ranges(problem.batch, 1), cuts)
