"""A module that is written as a proto is the same module to hlokiln's reader and to XLA's."""

import pytest
from jaxlib import xla_client

from emitters.hlo.proto_writer import to_proto
from emitters.hlo.readers import read
from tests.emitters.hlo.samples import SAMPLES
from tests.emitters.hlo.support import encoded, entry
from tests.emitters.hlo.test_forms import NOT_IN_EVERY_XLA


def through_xla(proto):
    return xla_client.XlaComputation(proto).get_hlo_module().as_serialized_hlo_module_proto()


@pytest.mark.parametrize("name", SAMPLES)
def test_a_sample_keeps_its_key(name):
    text = entry(SAMPLES[name])
    proto = to_proto(read(text))
    assert encoded(proto) == encoded(text)
    assert to_proto(read(proto)) == proto
    if name not in NOT_IN_EVERY_XLA:
        assert encoded(through_xla(proto)) == encoded(text)


def test_the_calling_convention_is_kept():
    text = entry(
        "x:f32[2,3]; y:f32[4]; z = (f32[2,3], f32[4]) tuple(x, y)",
        ", input_output_alias={ {0}: (0, {}, may-alias) }, buffer_donor={ (1, {}) }, "
        "entry_computation_layout={(f32[2,3]{0,1}, f32[4]{0})->(f32[2,3]{0,1}, f32[4]{0})}",
    )
    module = read(through_xla(to_proto(read(text))))
    assert (len(module.aliases), len(module.donors), module.parameter_shapes[0].layout) == (1, 1, (0, 1))
    assert encoded(to_proto(module)) == encoded(text)
