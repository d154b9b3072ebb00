"""Makes a lowered module's bytes the same in every process.

The service recognises a request that it has seen before by its bytes, and then answers without parsing the module.
"""

import functools
import operator
from collections.abc import Mapping
from typing import Any

from hlokiln import forks

_EDITED_FIELDS = {
    "Module": ("name", "entry_computation_name", "computations", "id", "stack_frame_index", "frontend_attributes"),
    "Computation": ("name", "instructions"),
    "Instruction": ("metadata", "frontend_attributes"),
    "FrontendAttributes": ("map",),
    "FrontendAttribute": ("key", "value"),
}


def repeatable(proto: bytes, name: str) -> bytes:
    """Return the module under this name, with its maps sorted, and without source locations or serial numbers."""
    module = _classes()["Module"].FromString(proto)
    names = {each.name: f"computation.{number}" for number, each in enumerate(module.computations)}
    module.name, module.entry_computation_name = name, names[module.entry_computation_name]
    module.ClearField("id")
    module.ClearField("stack_frame_index")
    _sort_attributes(module)
    for computation in module.computations:
        computation.name = names[computation.name]
        for instruction in computation.instructions:
            instruction.ClearField("metadata")
            _sort_attributes(instruction)
    return bytes(module.SerializeToString(deterministic=True))


def _sort_attributes(message: Any) -> None:
    """XLA writes a map's entries in the order of a hash table, which differs from one process to the next."""
    if message.frontend_attributes:
        attributes = _classes()["FrontendAttributes"].FromString(message.frontend_attributes)
        attributes.map.sort(key=operator.attrgetter("key"))
        message.frontend_attributes = attributes.SerializeToString()


@functools.cache
def _classes() -> Mapping[str, Any]:
    with forks.postponed():  # A program whose modules are all in the disk cache never pays for importing protobuf.
        from hlokiln.format import schema

    return schema.partial_classes(_EDITED_FIELDS)
