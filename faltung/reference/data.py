"""Test data: zero mean, and scaled so that a sum is near 1.

On data that is all positive, sums in the wrong layout come close to the right ones, and pass.
"""

import math

import numpy as np

from faltung.problem import Problem, Tensor
from faltung.problem.dtypes import Array, is_integer
from faltung.settings import Settings

DEFAULT_SEED = Settings.debug_driver_prng_seed

# A large tensor repeats a pool of random values, which is as fast as a copy. The lengths are primes, one for each
# input, so no stride of a tensor is a period and no two tensors repeat together.
_POOL_LENGTHS = (1_000_003, 999_983, 999_979, 999_961, 999_959)


def _storage(tensor: Tensor, rms: float, pool_length: int, generator: np.random.Generator) -> Array:
    count = tensor.span.stop
    if is_integer(tensor.dtype):
        pool = generator.integers(-128, 128, min(count, pool_length)).astype(tensor.dtype)
    else:
        pool = (generator.uniform(-1, 1, min(count, pool_length)) * math.sqrt(3) * rms).astype(tensor.dtype)
    return np.resize(pool, count)


def into_int8(problem: Problem) -> float:
    """The factor that brings most sums of int8 test data into the range of int8."""
    return 1 / (128 * math.sqrt(max(problem.terms, 1)))


def sample_inputs(problem: Problem, seed: int = DEFAULT_SEED) -> dict[str, Array]:
    """The flat contents of each buffer that the problem reads. Integers cover the whole range of int8."""
    generator = np.random.default_rng(seed)
    terms = max(problem.terms, 1)
    sizes = dict.fromkeys(problem.operands, terms**-0.25)
    if problem.epilogue.scale and is_integer(problem.dtype):
        sizes[problem.epilogue.scale] = into_int8(problem)
    return {
        tensor.buffer: _storage(tensor, sizes.get(tensor, 1.0), pool_length, generator)
        for tensor, pool_length in zip(problem.inputs, _POOL_LENGTHS, strict=False)
    }
