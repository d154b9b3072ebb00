"""Elementary and special functions, and the integer and complex arithmetic that takes many instructions."""

import jax.numpy as jnp
from jax.scipy import special

from benchmarks.sweep.cases import Case, array, grad, indices, uniform

SIZE = 50_000
ANYWHERE = [jnp.exp, jnp.sin, jnp.tan, jnp.tanh, jnp.arctan, jnp.arcsinh, jnp.sinc, special.erf, special.erfc]
ANYWHERE += [special.expit, special.log_ndtr, special.i0e, special.i1]
POSITIVE = [jnp.log, jnp.log1p, jnp.sqrt, jnp.cbrt, special.gammaln, special.digamma, special.gamma]
FRACTIONS = [jnp.arccos, special.erfinv, special.ndtri, special.logit]
PAIRS = [jnp.power, jnp.arctan2, jnp.hypot, jnp.logaddexp, jnp.remainder, special.xlogy, special.betaln]


def cases():
    for type in "f32", "f64":
        x, positive, fraction = (uniform(type, *ends, SIZE) for ends in ((-5, 5), (0.1, 20), (0.01, 0.99)))
        for functions, inputs in (
            (ANYWHERE, [x]),
            (POSITIVE, [positive]),
            (FRACTIONS, [fraction]),
            (PAIRS, [positive] * 2),
        ):
            for function in functions:
                yield Case(function.__name__, function, *inputs)
        yield Case("grad gammaln", grad(special.gammaln), positive)
        yield Case("power 1.5", lambda x: x**1.5, positive)
        yield Case("sin of large angles", jnp.sin, uniform(type, 0, 1e7, SIZE))
        few = uniform(type, 1.5, 10, 2000)
        yield Case("gammainc", special.gammainc, few, few)
        yield Case("betainc", special.betainc, few, few, uniform(type, 0, 1, 2000))
        yield Case("zeta", special.zeta, few, few)
        yield Case("trigamma", lambda x: special.polygamma(1, x), few)
    for size in 1, 100:
        yield Case("gammaln", special.gammaln, uniform("f64", 0.1, 20, size))
    yield Case("exp1", special.exp1, uniform("f64", 0.1, 20, 200))
    yield Case("bessel_jn", lambda x: special.bessel_jn(x, v=4), uniform("f64", 1, 10, 2000))
    yield Case("polyval", jnp.polyval, array("f64", 20), uniform("f64", -1, 1, SIZE))
    for type in "c64", "c128":
        z = array(type, SIZE)
        for function in jnp.exp, jnp.log, jnp.sqrt, jnp.sin, jnp.tanh, jnp.abs, jnp.angle:
            yield Case(function.__name__, function, z)
        for function in jnp.multiply, jnp.divide, jnp.power:
            yield Case(function.__name__, function, z, z)
        yield Case("phase", lambda x: jnp.exp(1j * x), array("f32" if type == "c64" else "f64", SIZE))
    for type in "s32", "s64":
        n = array(type, SIZE)
        yield Case("divmod by 7", lambda n: divmod(n, 7), n)
        yield Case("divmod by data", lambda n, d: divmod(n, d + 1), n, indices(1000, SIZE, type=type))
        yield Case("mod by a scalar", lambda n, d: n % (d + 1), n, indices(1000, type=type))
        yield Case("power", jnp.power, n, indices(5, SIZE, type=type))
    yield Case("gcd", jnp.gcd, array("s32", 5000), array("s32", 5000))
