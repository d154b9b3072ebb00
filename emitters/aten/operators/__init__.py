"""The rules, in a file for each family of operators. Importing this package enters them all in the table."""

from emitters.aten.operators import (  # noqa: F401
    activations,
    attention,
    convolution,
    creation,
    indexing,
    normalisation,
    pointwise,
    pooling,
    products,
    random,
    reductions,
    sizes,
    views,
)
