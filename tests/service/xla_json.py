"""Converts a module to protobuf's JSON mapping, using XLA's own schema rather than ours.

jaxlib has no JSON printer, but like any C++ program that uses protobuf it embeds its serialised descriptors.
"""

import functools
import mmap
from pathlib import Path

import jaxlib
from google.protobuf import descriptor_pb2, descriptor_pool, json_format, message_factory

_SYNTAX = b"\x62\x06proto3"  # A serialised FileDescriptorProto starts with its name and ends with this field.


@functools.cache
def _module_class():
    pool, added = descriptor_pool.DescriptorPool(), set()

    def add(name):
        added.add(name)
        start = library.find(b"\x0a%c%s\x12" % (len(name), name.encode()))
        assert start >= 0, f"jaxlib does not embed {name}"
        file = descriptor_pb2.FileDescriptorProto.FromString(library[start : library.find(_SYNTAX, start)] + _SYNTAX)
        for dependency in file.dependency:
            if dependency not in added:
                add(dependency)
        pool.Add(file)

    path = next(Path(jaxlib.__file__).parent.glob("libjax_common.*"))
    with path.open("rb") as binary, mmap.mmap(binary.fileno(), 0, access=mmap.ACCESS_READ) as library:
        add("xla/service/hlo.proto")
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("xla.HloModuleProto"))


def as_json(proto, **style):
    return json_format.MessageToDict(_module_class().FromString(proto), **style)
