"""The kernels that transform and multiply Winograd's points: on a GPU, on Hopper's tensor cores, and on a CPU."""

from faltung.plans import Launch
from faltung.problem import Problem, Tensor
from faltung.solvers import register_image, register_tiles, wgmma
from faltung.solvers.implicit_gemm import gemm_launches, gemm_ms, gemm_space
from faltung.solvers.lines import lanes_of, transform_filters, transform_images
from faltung.solvers.packing import as_packed
from faltung.solvers.space import Config, Space
from faltung.solvers.winograd_points import Points
from faltung.solvers.workspace import Workspace


class OnTiles:
    @staticmethod
    def transform(
        points: Points, config: Config, name: str, chunk: Problem, images: Tensor, to: Tensor, back: bool = False
    ) -> Launch:
        return points.transform(name, chunk, images, to, back)

    @staticmethod
    def space_for(product: Problem, points: Points) -> Space:
        return gemm_space(product, points.device)

    @staticmethod
    def time_ms(product: Problem, points: Points, config: Config) -> float:
        return gemm_ms(product, points.device, config)

    @staticmethod
    def multiply(product: Problem, points: Points, config: Config, workspace: Workspace) -> list[Launch]:
        return gemm_launches(product, points.device, config, workspace)


class OnWgmma(OnTiles):
    @staticmethod
    def space_for(product: Problem, points: Points) -> Space:
        return wgmma.space_for(as_packed(product, points.planes, points.workspace))

    @staticmethod
    def time_ms(product: Problem, points: Points, config: Config) -> float:
        return wgmma.schedule_for(as_packed(product, points.planes, points.workspace), points.device, config)[0]

    @staticmethod
    def multiply(product: Problem, points: Points, config: Config, workspace: Workspace) -> list[Launch]:
        return wgmma.multiply(product, as_packed(product, points.planes, workspace), points.device, config, workspace)


class OnRegisters(OnTiles):
    @staticmethod
    def transform(
        points: Points, config: Config, name: str, chunk: Problem, images: Tensor, to: Tensor, back: bool = False
    ) -> Launch:
        if name != "filters":
            return transform_images(chunk, points.device, points.axes, name, images, to, back)
        strip = config.vectors * lanes_of(chunk, points.device)
        return transform_filters(chunk, points.device, points.axes, images, to, strip)

    @staticmethod
    def space_for(product: Problem, points: Points) -> Space:
        return register_tiles.space_for(product, points.device)

    @staticmethod
    def time_ms(product: Problem, points: Points, config: Config) -> float:
        return register_tiles.tile_for(product, points.device, config).time_ms

    @staticmethod
    def multiply(product: Problem, points: Points, config: Config, workspace: Workspace) -> list[Launch]:
        tile = register_tiles.tile_for(product, points.device, config)
        if isinstance(tile, register_image.Tile):
            return [tile.with_own_pixels().launch(product.w)]
        return tile.launches(workspace)
