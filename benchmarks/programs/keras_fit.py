"""Keras on its JAX backend: fit a small transformer that classifies sequences of tokens."""

import os

os.environ["KERAS_BACKEND"] = "jax"

import keras
import numpy as np
from keras import layers

keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)
labels = rng.integers(4, size=1600)
is_topical = rng.random((1600, 64)) < 0.15
tokens = np.where(is_topical, 50 * labels[:, None], 0) + rng.integers(np.where(is_topical, 50, 1000))

inputs = keras.Input((64,), dtype="int32")
x = layers.Embedding(1000, 64)(inputs)
x = layers.LayerNormalization()(x + layers.MultiHeadAttention(num_heads=4, key_dim=16)(x, x))
x = layers.LayerNormalization()(x + layers.Dense(64)(layers.Dense(128, activation="gelu")(x)))
x = layers.Dropout(0.1)(layers.GlobalAveragePooling1D()(x))
model = keras.Model(inputs, layers.Dense(4, activation="softmax")(x))

model.compile(optimizer=keras.optimizers.Adam(3e-4), loss="sparse_categorical_crossentropy", metrics=["accuracy"])
history = model.fit(tokens, labels, batch_size=32, epochs=2, validation_split=0.2, verbose=0).history
print("losses:", *history["loss"])
print("validation losses:", *history["val_loss"])
print("largest probabilities:", *model.predict(tokens[:4], verbose=0).max(axis=1))
