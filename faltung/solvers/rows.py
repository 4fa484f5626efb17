"""What the kernels that unroll a filter's rows have in common."""

from faltung.plans import DeviceInfo
from faltung.solvers.product import Product

_OF_THE_IMAGE = ("N", "D", "H", "W", "O", "P", "Q", "RESULT_D", "RESULT_H", "RESULT_W")
_UNROLLED_TAPS = 9


def macros(product: Product, device: DeviceInfo) -> tuple[dict[str, int | str], dict[str, int]]:
    """The layer as defines, and as sizes all that changes with the batch and the image."""
    geometry = {name: value for name, value in product.geometry().items() if not name.startswith("LIVE")}
    defines = product.direction_defines() | {
        name: value for name, value in geometry.items() if name not in _OF_THE_IMAGE
    }
    _, rows, taps = product.problem.filter_size
    defines["ROW_LOOP"] = "UNROLL" if rows * taps <= _UNROLLED_TAPS and product.phases[1] == 1 else "ROLLED"
    defines["STORE_LOOP"] = "ROLLED" if device.is_cpu else "UNROLL"  # on a CPU, a vector store is much code
    return defines, {name: geometry[name] for name in _OF_THE_IMAGE} | {"G": product.problem.groups}
