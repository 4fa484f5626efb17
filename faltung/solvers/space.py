"""A solver's tuning space, as data."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence

from faltung.errors import ArgumentError


class Config(Mapping[str, int]):
    """A point of a space. Its values are attributes too."""

    def __init__(self, /, **values: int) -> None:
        self.__dict__.update(values)

    def __getattr__(self, name: str) -> int:
        raise AttributeError(f"The configuration has no parameter {name!r}.")

    def __getitem__(self, name: str) -> int:
        return int(self.__dict__[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self.__dict__)

    def __len__(self) -> int:
        return len(self.__dict__)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Config) and self.__dict__ == other.__dict__

    def __hash__(self) -> int:
        return hash(frozenset(self.__dict__.items()))

    def __repr__(self) -> str:
        return ",".join(f"{name}={value}" for name, value in self.items())


class Space(Sequence[Config]):
    """Every combination of the parameters' values that meets the constraints. With no parameters, one point."""

    def __init__(self, **values: Sequence[int]) -> None:
        if taken := [name for name in values if hasattr(Config, name)]:
            raise ArgumentError(f"A parameter cannot be named {taken[0]!r}: a configuration has that method.")
        self._configs = [Config(**dict(zip(values, row, strict=True))) for row in itertools.product(*values.values())]
        self.constraints: tuple[str, ...] = ()

    def where(self, name: str, holds: Callable[[Config], bool]) -> "Space":
        """The space without the points that break a constraint."""
        narrower = Space()
        narrower._configs, narrower.constraints = list(filter(holds, self._configs)), (*self.constraints, name)
        return narrower

    def __or__(self, other: "Space") -> "Space":
        both = Space()
        both._configs = [*self, *other]
        return both

    def __getitem__(self, index: int) -> Config:  # type: ignore[override]
        return self._configs[index]

    def __iter__(self) -> Iterator[Config]:
        return iter(self._configs)

    def __len__(self) -> int:
        return len(self._configs)
