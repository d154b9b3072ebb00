"""The compound operations, which have no kernel of their own and compile by expansion into simpler HLO.

An expansion takes a verified instruction without layouts, and returns an equivalent graph over the same operands, or
the instruction itself to keep it. The graph may hold tuples, complex numbers and other compound operations. Writing an
algorithm once as HLO gives it to every target, and lets fusion and the matmul kernels work on it.
"""

from collections.abc import Callable, Mapping
from types import MappingProxyType

from emitters.hlo.external_calls import is_external
from emitters.hlo.module import Instruction
from emitters.passes.expand import batch_norm, conversions, eigh, gamma, lu, qr, random, single_device, triangular
from emitters.passes.expand.lapack import expand_if_faster
from emitters.passes.expand.scan import scan
from emitters.passes.expand.select_and_scatter import select_and_scatter

Expansion = Callable[[Instruction], Instruction]

_CUSTOM_CALLS: Mapping[str, Expansion] = {
    "AllocateBuffer": single_device.allocate_buffer,
    "Eigh": eigh.eigh,
    "LuDecomposition": lu.lu,
    "ProductOfElementaryHouseholderReflectors": qr.householder_product,
    "Qr": qr.qr,
}


def _custom_call(instruction: Instruction) -> Instruction:
    """Expand a custom call. Unless it is external, any target that `_CUSTOM_CALLS` lacks is a sharding annotation."""
    if is_external(instruction):
        if instruction.attributes["custom_call_target"] in gamma.OPCODES_BY_TARGET:
            return gamma.expand_gamma(instruction)
        return expand_if_faster(instruction)
    return _CUSTOM_CALLS.get(instruction.attributes["custom_call_target"], single_device.forward)(instruction)


EXPANSIONS: Mapping[str, Expansion] = MappingProxyType(
    {
        "all-gather": single_device.forward,
        "all-reduce": single_device.forward,
        "all-to-all": single_device.forward,
        "batch-norm-grad": batch_norm.grad,
        "batch-norm-inference": batch_norm.inference,
        "batch-norm-training": batch_norm.training,
        "bitcast-convert": conversions.bitcast_convert,
        "cholesky": triangular.cholesky,
        "collective-broadcast": single_device.forward,
        "collective-permute": single_device.collective_permute,
        "copy-done": single_device.copy_done,
        "copy-start": single_device.copy_start,
        "custom-call": _custom_call,
        "domain": single_device.forward,
        "get-dimension-size": single_device.get_dimension_size,
        "partition-id": single_device.device_id,
        "reduce-scatter": single_device.forward,
        "replica-id": single_device.device_id,
        "rng": random.rng,
        "rng-bit-generator": random.rng_bit_generator,
        "scan": scan,
        "select-and-scatter": select_and_scatter,
        "set-dimension-size": single_device.set_dimension_size,
        "stochastic-convert": conversions.stochastic_convert,
        "triangular-solve": triangular.triangular_solve,
    }
)
