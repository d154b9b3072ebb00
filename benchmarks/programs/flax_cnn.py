"""Flax NNX with Optax: train a convolutional network on noisy images of ten patterns."""

import numpy as np
import optax
from flax import nnx

rng = np.random.default_rng(0)
patterns = rng.normal(size=(10, 7, 7, 1)).repeat(4, axis=1).repeat(4, axis=2)
labels = rng.integers(10, size=2176)
images = (0.3 * patterns[labels] + rng.normal(size=(2176, 28, 28, 1))).astype(np.float32)


class CNN(nnx.Module):
    def __init__(self, rngs):
        self.first = nnx.Conv(1, 32, kernel_size=(3, 3), rngs=rngs)
        self.norm = nnx.BatchNorm(32, rngs=rngs)
        self.second = nnx.Conv(32, 64, kernel_size=(3, 3), rngs=rngs)
        self.hidden = nnx.Linear(7 * 7 * 64, 256, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.output = nnx.Linear(256, 10, rngs=rngs)

    def __call__(self, x):
        x = nnx.avg_pool(nnx.relu(self.norm(self.first(x))), (2, 2), strides=(2, 2))
        x = nnx.avg_pool(nnx.relu(self.second(x)), (2, 2), strides=(2, 2))
        return self.output(self.dropout(nnx.relu(self.hidden(x.reshape(len(x), -1)))))


def loss_of(model, images, labels):
    return optax.softmax_cross_entropy_with_integer_labels(model(images), labels).mean()


@nnx.jit
def train_step(model, optimizer, metrics, images, labels):
    loss, grads = nnx.value_and_grad(loss_of)(model, images, labels)
    optimizer.update(model, grads)
    metrics.update(loss=loss)


model = CNN(nnx.Rngs(0))
optimizer = nnx.Optimizer(model, optax.sgd(0.003, momentum=0.9), wrt=nnx.Param)
metrics = nnx.MultiMetric(loss=nnx.metrics.Average("loss"))
for step, start in enumerate(range(0, 1920, 32), 1):
    train_step(model, optimizer, metrics, images[start : start + 32], labels[start : start + 32])
    if step % 20 == 0:
        print(f"loss up to step {step}:", metrics.compute()["loss"])
        metrics.reset()

model.eval()
print("test loss:", nnx.jit(loss_of)(model, images[1920:], labels[1920:]))
