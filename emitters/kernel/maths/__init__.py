"""The elementary functions on f32 and f64, and the integer operations, written once in the kernel IR.

They therefore vectorise like any other code, and need neither libm on a CPU nor libdevice on a GPU. Most functions take
the same three steps: reduce the argument to a short interval, evaluate a polynomial P from `coefficients.py` there, and
reconstruct the result. Special cases are selected in each lane, without branches. docs/numerics.md has the error
bounds.
"""
