"""Names that the JAX adapter gives to what it makes, and that the service recognises."""

EAGER_OPERATIONS = "eager operations"
"""The one module name that is shared by all the small modules that JAX compiles for operations outside `jit`."""

WRAPPER_TARGET = "hlokiln_run"
"""The custom call in the wrapper that XLA compiles in place of a user's module. A dump of XLA's holds such wrappers."""
