"""Convolutions in one to three dimensions: filters of one channel, layers in both layouts, and transposed layers."""

from functools import partial

import jax.scipy.signal
from jax import lax

from benchmarks.sweep.cases import Case, array, grad

LAYOUTS = {"last": ("N{}C", "{}IO", "N{}C"), "first": ("NC{}", "OI{}", "NC{}")}


def layer(channels, image, kernel, type="f32", stride=1, groups=1, dilation=1, upsampling=1):
    """Yield the cases of a layer with its `channels` first or last, and of its gradients."""
    rank = len(image) - 2
    layout = tuple(each.format("HWD"[:rank]) for each in LAYOUTS[channels])
    convolve = partial(
        lax.conv_general_dilated,
        window_strides=(stride,) * rank,
        padding="SAME" if upsampling == 1 else [(2, 2)] * rank,
        lhs_dilation=(upsampling,) * rank,
        rhs_dilation=(dilation,) * rank,
        dimension_numbers=layout,
        feature_group_count=groups,
    )
    options = {"stride": stride, "groups": groups, "dilation": dilation, "upsampling": upsampling}
    title = ", ".join([f"channels {channels}", *(f"{name} {value}" for name, value in options.items() if value > 1)])
    yield Case(title, convolve, array(type, *image), array(type, *kernel))
    yield Case(f"grad, {title}", grad(convolve, (0, 1)), array(type, *image), array(type, *kernel))


def cases():
    filtered = partial(jax.scipy.signal.convolve, mode="same", method="direct")
    for length, taps in (10, 3), (1000, 31), (10**6, 5), (10**5, 101), (4000, 4000):
        yield Case("filter", filtered, array("f32", length), array("f32", taps))
    yield Case("grad of a filter", grad(filtered, (0, 1)), array("f32", 10**5), array("f32", 101))
    for type in "f64", "c64":
        yield Case("filter", filtered, array(type, 20_000), array(type, 64))
    integers = array("s32", 1, 1, 200, 200), array("s32", 1, 1, 5, 5)
    yield Case("integers", partial(lax.conv, window_strides=(1, 1), padding="SAME"), *integers)
    for image, kernel in ((300, 300), (31, 31)), ((512, 512), (3, 3)), ((32, 32, 32), (5, 5, 5)):
        yield Case("filter", filtered, array("f64", *image), array("f64", *kernel))

    yield from layer("last", (8, 16, 16, 64), (3, 3, 64, 64))
    yield from layer("last", (4, 16, 16, 32), (3, 3, 32, 32), "f64")
    yield from layer("last", (4, 32, 32, 64), (3, 3, 64, 128), stride=2)
    yield from layer("last", (1, 7, 7, 512), (3, 3, 512, 512))
    yield from layer("last", (1, 223, 223, 3), (7, 7, 3, 32), stride=2)
    yield from layer("last", (32, 28, 28, 1), (3, 3, 1, 32))
    yield from layer("last", (1, 256, 256, 3), (5, 5, 3, 3))
    yield from layer("last", (4, 64, 64, 32), (3, 3, 32, 1))
    yield from layer("last", (2, 48, 48, 32), (3, 3, 32, 32), dilation=3)
    yield from layer("last", (4, 16, 16, 64), (4, 4, 64, 32), upsampling=2)
    yield from layer("last", (4, 16, 16, 64), (3, 3, 64, 32), upsampling=2)
    yield from layer("last", (1, 29, 29, 72), (3, 3, 1, 72), groups=72)
    yield from layer("last", (1, 16, 16, 64), (3, 3, 8, 64), groups=8)
    yield from layer("last", (1, 16, 16, 16, 16), (3, 3, 3, 16, 16))
    yield from layer("first", (8, 32, 32, 32), (32, 32, 3, 3))
    yield from layer("first", (4, 64, 56, 56), (64, 64, 1, 1))
    yield from layer("first", (32, 1, 28, 28), (8, 1, 5, 5))
    yield from layer("first", (4, 32, 32, 32), (3, 32, 4, 4), upsampling=2)
    yield from layer("first", (1, 40, 29, 29), (40, 1, 5, 5), groups=40)
    yield from layer("first", (8, 32, 2000), (32, 32, 5))
