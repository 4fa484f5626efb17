"""A quantised layer in one call: int8 in, a per-channel scale, a bias, ReLU, and int8 out."""

import numpy as np

import faltung

random = np.random.default_rng(0)
x = random.integers(-128, 128, (8, 28, 28, 64), np.int8)
w = random.integers(-128, 128, (128, 3, 3, 64), np.int8)
scale = random.uniform(1e-4, 5e-4, 128).astype(np.float32)
bias = random.uniform(-10, 10, 128).astype(np.float32)

layer = faltung.plan(x, w, bias, padding=1, layout="NHWC", alpha=scale, activation="relu", out_dtype=np.int8)
y = layer(x)

sums = faltung.conv(x, w, padding=1, layout="NHWC")  # exact, in int32
assert np.array_equal(y, np.rint(sums * scale.astype(np.float64) + bias).clip(0, 127))
print(y.dtype, y.shape, "from", layer.solution.solver)
