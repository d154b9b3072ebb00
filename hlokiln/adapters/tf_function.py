"""The TensorFlow adapter. It gets HLO from TensorFlow's own XLA bridge."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from hlokiln.adapters.base import LARGEST_EMBEDDED_BYTES, Adapter, Call, Runner, Specialization
from hlokiln.errors import UnsupportedModule
from hlokiln.runtime.artifact import Artifact

_TENSORS = (tf.Tensor, tf.TensorSpec, np.ndarray, np.generic)


class TensorFlowAdapter(Adapter):
    """The adapter for a `tf.function`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        structure = args, dict(sorted(kwargs.items()))
        leaves = tf.nest.flatten(structure)
        outline = repr(tf.nest.pack_sequence_as(structure, range(len(leaves))))
        return Call((outline, tuple(map(_type_of, leaves))), leaves, structure)

    def lower(self, call: Call) -> Specialization:
        return _TensorFlowSpecialization(self._function, call)

    def is_tracing(self) -> bool:
        return not tf.executing_eagerly()

    def trace(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._function(*args, **kwargs)


class _TensorFlowSpecialization(Specialization):
    """A `tf.function` that is lowered for one signature.

    The module takes the tensor arguments, and then the tensors and variables that the graph captured, in the order of
    capture. It returns the function's tensors, and then each variable that changed, as an alias of its parameter.
    """

    def __init__(self, function: Callable[..., Any], call: Call) -> None:
        self._tensors = [number for number, leaf in enumerate(call.leaves) if isinstance(leaf, _TENSORS)]
        specs = [tf.TensorSpec(call.leaves[number].shape, call.leaves[number].dtype) for number in self._tensors]

        def flat(*tensors: Any) -> Any:
            given = dict(zip(self._tensors, tensors))
            leaves = [given.get(number, leaf) for number, leaf in enumerate(call.leaves)]
            args, kwargs = tf.nest.pack_sequence_as(call.structure, leaves)
            return function(*args, **kwargs)

        traced = tf.function(flat, autograph=False).get_concrete_function(*specs)
        self._outputs = traced.structured_outputs

        def whole(*tensors: Any) -> Any:
            # If XLA needs a capture's value at compile time, as for an axis, it drops that parameter without saying
            # which one it dropped. So every capture that could be needed in this way becomes a constant first.
            captures = [tf.constant(each.numpy()) if _is_embedded(each) else each for each in traced.captured_inputs]
            results = tf.nest.flatten(traced._call_flat(list(tensors), captures), expand_composites=True)
            return [result for result in results if result is not None]

        compiled = tf.function(whole, jit_compile=True, autograph=False)
        try:
            self.module = compiled.experimental_get_compiler_ir(*specs)("hlo_serialized")
        except (ValueError, tf.errors.OpError) as error:
            raise UnsupportedModule(f"TensorFlow cannot lower the function to HLO: {error}") from error
        variables = {variable.handle.ref(): variable for variable in traced.variables}
        self._captures = [
            variables[each.ref()] if each.dtype == tf.resource else each
            for each in compiled.get_concrete_function(*specs).captured_inputs
        ]

    def parameters(self, call: Call) -> list[NDArray[Any]]:
        return [_view(value) for value in (*(call.leaves[number] for number in self._tensors), *self._captures)]

    def load(self, artifact: Artifact) -> Runner:
        executable, outputs = artifact.load(), tf.nest.flatten(self._outputs, expand_composites=True)
        updated = {
            alias["result"]: self._captures[alias["parameter"] - len(self._tensors)]
            for alias in artifact.manifest["aliases"]
        }

        def run(call: Call) -> Any:
            results = [tf.constant(result) for result in executable(*self.parameters(call))]
            for number, variable in updated.items():
                variable.assign(results[number], read_value=False)
            remaining = iter(results)
            leaves = [None if output is None else next(remaining) for output in outputs]
            return tf.nest.pack_sequence_as(self._outputs, leaves, expand_composites=True)

        return run


def _type_of(leaf: Any) -> Hashable:
    """Return a leaf's part of the signature. As for `tf.function`, that is a variable's identity or a value itself."""
    if isinstance(leaf, _TENSORS):
        return tuple(leaf.shape), tf.as_dtype(leaf.dtype)
    if isinstance(leaf, tf.Variable):
        return tf.Variable, leaf.ref()
    if not isinstance(leaf, Hashable) or isinstance(leaf, tf.__internal__.CompositeTensor):
        raise TypeError(
            f"an argument must be a dense tensor, a variable or hashable, and {type(leaf).__name__} is none"
        )
    return type(leaf), leaf


def _is_embedded(capture: Any) -> bool:
    """Return whether a captured tensor becomes a constant: it is small, or of a type that shapes and axes have."""
    if capture.dtype == tf.resource:
        return False
    is_small = capture.shape.num_elements() * capture.dtype.size <= LARGEST_EMBEDDED_BYTES
    return bool(is_small or capture.dtype in (tf.int32, tf.int64))


def _view(value: Any) -> NDArray[Any]:
    """Return a tensor's memory as a NumPy array. This uses `_numpy`, because the public `numpy` method copies."""
    tensor = value.value() if isinstance(value, tf.Variable) else value
    return np.asarray(tensor._numpy() if isinstance(tensor, tf.Tensor) else tensor)
