"""Train two layers to imitate a fixed filter, with the forward pass and the three gradients."""

import numpy as np

import faltung

random = np.random.default_rng(0)


def normal(*shape: int, size: float = 1.0) -> np.ndarray:
    return size * random.standard_normal(shape, np.float32)


x = normal(8, 4, 16, 16)
target = faltung.conv(x, normal(2, 4, 3, 3, size=0.2), padding=1)
w1, b1, w2 = normal(16, 4, 3, 3, size=0.2), np.zeros(16, np.float32), normal(2, 16, 1, 1, size=0.2)

losses = []
for _ in range(100):
    hidden = faltung.conv(x, w1, b1, padding=1, activation="relu")
    error = faltung.conv(hidden, w2) - target
    losses.append(float(np.mean(error**2)))

    dy = 2 * error / error.size
    dhidden = faltung.conv_backward_data(dy, w2, hidden.shape) * (hidden > 0)
    w2 -= 0.2 * faltung.conv_backward_weights(hidden, dy, w2.shape)
    w1 -= 0.2 * faltung.conv_backward_weights(x, dhidden, w1.shape, padding=1)
    b1 -= 0.2 * faltung.conv_backward_bias(dhidden)

assert losses[-1] < losses[0] / 10
print(f"The loss fell from {losses[0]:.3f} to {losses[-1]:.3f}")
