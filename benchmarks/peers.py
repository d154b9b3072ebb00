"""Races hlokiln against eager PyTorch on four models, and against NumPy on the sorts. It needs the `torch` extra.

The models here are PyTorch versions of those with the same names in `workloads.py`.
"""

import statistics

import jax
import numpy as np
import torch
from torch.nn import functional

import emitters
from benchmarks.timing import median_time
from benchmarks.workloads import WORKLOADS, hlo_proto


def block(p, x, heads):
    length, width = x.shape
    qkv = functional.layer_norm(x, (width,), p["g1"], p["b1"]) @ p["qkv"]
    q, k, v = (t.reshape(1, length, heads, -1).transpose(1, 2) for t in qkv.chunk(3, -1))
    attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
    x = x + attended.transpose(1, 2).reshape(x.shape) @ p["out"]
    hidden = functional.layer_norm(x, (width,), p["g2"], p["b2"]) @ p["up"]
    return x + functional.gelu(hidden, approximate="tanh") @ p["down"]


def transformer(blocks, x, heads=6):
    for p in blocks:
        x = block(p, x, heads)
    return x


def gradients(loss, tree):
    leaves = [leaf.requires_grad_() for leaf in jax.tree.leaves(tree)]
    return leaves, torch.autograd.grad(loss(), leaves)


def transformer_grad(blocks, x):
    return gradients(lambda: transformer(blocks, x, heads=4).square().mean(), blocks)[1]


def mlp_train_step(layers, x, labels):
    def loss(hidden=x):
        for w, b in layers[:-1]:
            hidden = torch.addmm(b, hidden, w).tanh()
        return functional.cross_entropy(torch.addmm(layers[-1][1], hidden, layers[-1][0]), labels.long())

    return [torch.add(p.detach(), g, alpha=-0.1) for p, g in zip(*gradients(loss, layers))]


def resnet_block(x, w1, w2, gain, bias):
    def conv(image, w):
        return functional.conv2d(image.permute(0, 3, 1, 2), w.permute(3, 2, 0, 1), padding=1).permute(0, 2, 3, 1)

    return conv(torch.addcmul(bias, conv(x, w1), gain).relu_(), w2).add_(x).relu_()


PEERS = [
    *((model.__name__, "PyTorch", model) for model in (resnet_block, mlp_train_step, transformer, transformer_grad)),
    ("sort", "NumPy, unstable", np.sort),
    ("sort", "NumPy, stable", lambda x: np.sort(x, stable=True)),
    ("argsort_rows", "NumPy, unstable", np.argsort),
    ("argsort_rows", "NumPy, stable", lambda x: np.argsort(x, stable=True)),
]


def race(name, peer, function):
    """Check the workload `name` against the `peer`'s `function`, time both, and print a row of the table."""
    ours, arguments = WORKLOADS[name]()
    run = emitters.compile(hlo_proto(jax.jit(ours).lower(*arguments))).load()
    flat = [np.asarray(x) for x in jax.tree.leaves(jax.device_put(arguments))]
    given = jax.tree.map(torch.tensor, arguments) if peer == "PyTorch" else arguments
    if "unstable" not in peer:
        for got, want in zip(run(*flat), map(np.asarray, jax.tree.leaves(function(*given))), strict=True):
            np.testing.assert_allclose(got, want, 5e-4, 5e-4 * abs(want).max(), err_msg=name)
    rounds = [(median_time(lambda: function(*given)), median_time(lambda: run(*flat))) for _ in range(5)]
    theirs, mine = (1e3 * statistics.median(side) for side in zip(*rounds))
    print(f"| `{name}` | {peer} | {theirs:.2f} | {mine:.2f} | {theirs / mine:.2f} |")


if __name__ == "__main__":
    print(f"PyTorch {torch.__version__}, NumPy {np.__version__}; milliseconds\n")
    print("| workload | peer | its time | ours | ratio |\n|---|---|--:|--:|--:|")
    for entry in PEERS:
        race(*entry)
