"""Blur an image, and compare one pixel with its definition."""

import numpy as np

import faltung

image = np.random.default_rng(0).random((3, 240, 320), np.float32)
box = np.full((3, 1, 5, 5), 1 / 25, np.float32)

blurred = faltung.conv(image, box, padding="same", groups=3)

assert blurred.shape == image.shape
assert np.isclose(blurred[1, 100, 200], image[1, 98:103, 198:203].mean())
print("The spread of the pixels fell from", image.std(), "to", blurred.std())
