"""Runs JAX's compiled functions on hlokiln's code.

JAX goes on tracing, lowering, dispatching and owning the arrays. Where it would hand a module to XLA (`seam.py`),
`takeover.py` has hlokiln compile the module instead, and gives XLA a wrapper of the same signature (`wrapper.py`) whose
body is one call to a native handler (`handler.py`), which runs hlokiln's code.

`hlokiln.jit` takes the same path for one function. `dispatch.py` has a real `jax.jit` call it, and `routing.py` claims
its modules at the seam. `adapter.py` and `portable.py` lower it for any target, and can run it without the seam.
"""
