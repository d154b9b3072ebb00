"""The part of the schema of `xla.HloModuleProto` that hlokiln knows. The readers refuse any field that is not here.

Each field is written `number name type`, and `[]` after the type makes it repeated. The types are protobuf's own, the
messages and enumerations below, and these:

- `ignored` is a field that cannot change a result. It stays as opaque bytes, which is also the quickest way past it.
- `ignored_enum` is an enumeration that cannot change a result. It stays as a number.
- `shape` is a `Shape` that is left serialised, so that equal shapes are decoded only once.
- `floats`, `doubles` and `bools` are packed arrays. They stay as bytes, which are already the array's memory.
"""

import functools
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_MESSAGES = {
    "Wrapper": "1 hlo_module bytes",
    "Module": """
        1 name string, 2 entry_computation_name string, 3 computations Computation[], 4 host_program_shape Signature,
        5 id int64, 6 entry_computation_id int64, 7 schedule ignored, 8 input_output_alias Aliases,
        10 cross_program_prefetches ignored, 11 is_dynamic bool, 12 spmd_output_sharding ignored,
        13 profile_info ignored, 14 spmd_parameters_shardings ignored, 15 device_assignment DeviceAssignment,
        16 use_auto_spmd_partitioning bool, 17 stack_frame_index ignored, 18 buffer_donor Donors,
        19 frontend_attributes ignored, 20 original_value_recovery_table ignored, 21 device_type ignored,
        22 payloads bytes[], 23 pjrt_id int64, 24 debug_attributes ignored, 25 backend_config ignored""",
    "Computation": """
        1 name string, 2 instructions Instruction[], 4 program_shape ignored, 5 id int64, 6 root_id int64,
        7 is_fusion_computation bool, 8 execution_thread ignored, 9 backend_config ignored""",
    "Instruction": """
        1 name string, 2 opcode string, 3 shape shape, 7 metadata ignored, 8 literal Literal, 9 parameter_number int64,
        11 fusion_kind ignored, 13 tuple_index int64, 14 dimensions int64[], 15 window Window,
        16 convolution_dimension_numbers ConvolutionDimensions, 17 slice_dimensions Range[], 18 exponent_bits int32,
        19 mantissa_bits int32, 20 dynamic_slice_sizes int64[], 21 padding_config Padding, 22 outfeed_config ignored,
        23 distribution RandomDistribution, 24 epsilon float, 25 feature_index int64, 26 channel_id int64,
        27 infeed_config ignored, 28 custom_call_target string, 29 outfeed_shape ignored,
        30 dot_dimension_numbers DotDimensions, 31 fft_type FftType, 32 fft_length int64[],
        33 gather_dimension_numbers GatherDimensions, 34 gather_slice_sizes int64[], 35 id int64,
        36 operand_ids int64[], 37 control_predecessor_ids int64[], 38 called_computation_ids int64[],
        40 sharding ignored, 43 backend_config bytes, 45 all_reduce_id int64, 47 is_host_transfer bool,
        48 scatter_dimension_numbers ScatterDimensions, 49 replica_groups Group[], 50 feature_group_count int64,
        51 precision_config PrecisionConfig, 52 source_target_pairs Pair[], 54 domain_entry_sharding ignored,
        55 domain_exit_sharding ignored, 56 constrain_layout bool, 57 operand_shapes_with_layout shape[],
        58 batch_group_count int64, 59 triangular_solve_options SolveOptions, 60 is_stable bool,
        61 parameter_replication ignored, 62 cholesky_options CholeskyOptions, 63 comparison_direction string,
        65 custom_call_has_side_effect bool, 66 delta int64, 67 indices_are_sorted bool,
        68 frontend_attributes ignored, 69 unique_indices bool, 70 rng_algorithm RandomAlgorithm,
        71 use_global_device_ids bool, 72 comparison_type string, 73 is_cross_program_prefetch bool,
        74 output_operand_aliasing OperandAlias[], 75 padding_type ignored_enum, 76 custom_call_schedule ignored_enum,
        77 custom_call_api_version CustomCallApiVersion, 79 async_execution_thread ignored,
        80 cross_program_prefetch_index int32, 81 k int64, 82 statistics_viz ignored, 85 largest bool,
        87 collective_device_list Groups, 88 original_value ignored, 89 is_composite bool,
        91 result_accuracy ResultAccuracy, 92 iota_collective_device_list IotaGroups,
        93 mesh_axes_replica_group_list MeshGroups, 94 is_reverse bool, 95 num_carries int64,
        96 is_associative TriState, 97 conv_kind ignored_enum, 98 sparsity_config Empty,
        99 backend_config_payload Payload, 100 has_dynamic_root bool, 101 block_scaling_config Empty,
        102 comparison_order string""",
    "Empty": "",
    # These two are what the opaque bytes of `frontend_attributes` hold.
    "FrontendAttributes": "1 map FrontendAttribute[]",
    "FrontendAttribute": "1 key string, 2 value bytes",
    "Shape": """
        2 element_type PrimitiveType, 3 dimensions int64[], 4 tuple_shapes shape[], 5 layout Layout,
        6 is_dynamic_dimension bool[]""",
    "Layout": """
        1 minor_to_major int64[], 6 tiles Tile[], 7 element_size_in_bits int64, 8 memory_space int64,
        9 dim_level_types DimLevelType[], 10 physical_shape shape, 11 index_primitive_type PrimitiveType,
        12 pointer_primitive_type PrimitiveType, 13 dim_unique bool[], 14 dim_ordered bool[],
        15 dynamic_shape_metadata_prefix_bytes int64, 16 tail_padding_alignment_in_elements int64""",
    "Tile": "1 dimensions int64[]",
    "Literal": """
        1 shape shape, 2 preds bools, 3 u8s bytes, 4 s32s int32[], 5 s64s int64[], 6 u32s uint32[], 7 u64s uint64[],
        8 f32s floats, 9 f64s doubles, 10 tuple_literals Literal[], 11 f16s bytes, 12 c64s floats, 13 bf16s bytes,
        15 s8s bytes, 16 u16s bytes, 17 s16s bytes, 18 c128s doubles, 19 f8e5m2s bytes, 20 f8e4m3fns bytes,
        21 s4s bytes, 22 u4s bytes, 23 f8e4m3b11fnuzs bytes, 24 f8e5m2fnuzs bytes, 25 f8e4m3fnuzs bytes, 26 s2s bytes,
        27 u2s bytes, 28 f8e4m3s bytes, 29 f8e3m4s bytes, 32 f4e2m1fns bytes, 33 f8e8m0fnus bytes,
        35 f6e3m2fns bytes, 36 f6e2m3fns bytes""",
    "Signature": "1 parameters shape[], 2 result shape, 3 parameter_names ignored[]",
    "Aliases": "1 entries Alias[]",
    "Alias": """
        1 output_shape_index int64[], 2 parameter_number int64, 3 parameter_shape_index int64[], 4 kind ignored_enum""",
    "OperandAlias": "1 output_shape_index int64[], 2 operand_index int64, 3 operand_shape_index int64[]",
    "Donors": "1 entries Donor[]",
    "Donor": "1 parameter_number int64, 2 parameter_shape_index int64[]",
    "DeviceAssignment": "1 replica_count int32, 2 computation_count int32, 3 computation_devices ignored",
    "Window": "1 dimensions WindowDimension[]",
    "WindowDimension": """
        1 size int64, 2 stride int64, 3 padding_low int64, 4 padding_high int64, 5 window_dilation int64,
        6 base_dilation int64, 7 window_reversal bool""",
    "ConvolutionDimensions": """
        3 kernel_input_feature_dimension int64, 4 kernel_output_feature_dimension int64,
        6 kernel_spatial_dimensions int64[], 7 input_batch_dimension int64, 8 input_feature_dimension int64,
        9 output_batch_dimension int64, 10 output_feature_dimension int64, 11 input_spatial_dimensions int64[],
        12 output_spatial_dimensions int64[]""",
    "Range": "1 start int64, 2 limit int64, 3 stride int64",
    "Padding": "1 dimensions PaddingDimension[]",
    "PaddingDimension": "1 edge_padding_low int64, 2 edge_padding_high int64, 3 interior_padding int64",
    "DotDimensions": """
        1 lhs_contracting_dimensions int64[], 2 rhs_contracting_dimensions int64[], 3 lhs_batch_dimensions int64[],
        4 rhs_batch_dimensions int64[]""",
    "GatherDimensions": """
        1 offset_dims int64[], 2 collapsed_slice_dims int64[], 3 start_index_map int64[], 4 index_vector_dim int64,
        5 operand_batching_dims int64[], 6 start_indices_batching_dims int64[]""",
    "ScatterDimensions": """
        1 update_window_dims int64[], 2 inserted_window_dims int64[], 3 scatter_dims_to_operand_dims int64[],
        4 index_vector_dim int64, 5 input_batching_dims int64[], 6 scatter_indices_batching_dims int64[]""",
    "PrecisionConfig": "1 operand_precision Precision[], 2 algorithm Algorithm",
    "ResultAccuracy": "1 mode AccuracyMode, 2 tolerance ignored",
    "SolveOptions": "1 left_side bool, 2 lower bool, 3 unit_diagonal bool, 4 transpose_a Transpose",
    "CholeskyOptions": "1 lower bool",
    "Pair": "1 source int64, 2 target int64",
    "Group": "1 replica_ids int64[]",
    "Groups": "1 replica_groups Group[]",
    "IotaGroups": """
        1 num_replica_groups int64, 2 num_devices_per_group int64, 3 iota_reshape_dims int64[],
        4 iota_transpose_perm int32[]""",
    "MeshGroups": "1 mesh Mesh, 2 axes ignored",
    "Mesh": "1 axes MeshAxis[], 2 device_ids int64[], 3 iota_transform ignored",
    "MeshAxis": "1 name string, 2 size int64",
    "Payload": "1 value bytes, 2 id int64",
}

# The names of each enumeration's values, in order from 0.
_ENUMS = {
    "PrimitiveType": """
        PRIMITIVE_TYPE_INVALID PRED S8 S16 S32 S64 U8 U16 U32 U64 F16 F32 F64 TUPLE OPAQUE_TYPE C64 BF16 TOKEN C128
        F8E5M2 F8E4M3FN S4 U4 F8E4M3B11FNUZ F8E5M2FNUZ F8E4M3FNUZ S2 U2 F8E4M3 F8E3M4 S1 U1 F4E2M1FN F8E8M0FNU BUFFER
        F6E3M2FN F6E2M3FN""",
    "Algorithm": """
        ALG_UNSET ALG_DOT_ANY_F8_ANY_F8_F32 ALG_DOT_ANY_F8_ANY_F8_F32_FAST_ACCUM ALG_DOT_F16_F16_F16 ALG_DOT_F16_F16_F32
        ALG_DOT_BF16_BF16_BF16 ALG_DOT_BF16_BF16_F32 ALG_DOT_BF16_BF16_F32_X3 ALG_DOT_BF16_BF16_F32_X6
        ALG_DOT_TF32_TF32_F32 ALG_DOT_TF32_TF32_F32_X3 ALG_DOT_F32_F32_F32 ALG_DOT_F64_F64_F64 ALG_DOT_BF16_BF16_F32_X9
        ALG_DOT_BF16_BF16_FP8X3 ALG_DOT_BF16_BF16_FP8X4""",
    "AccuracyMode": "DEFAULT HIGHEST",
    "CustomCallApiVersion": """
        API_VERSION_UNSPECIFIED API_VERSION_ORIGINAL API_VERSION_STATUS_RETURNING API_VERSION_STATUS_RETURNING_UNIFIED
        API_VERSION_TYPED_FFI""",
    "DimLevelType": "DIM_DENSE DIM_COMPRESSED DIM_SINGLETON DIM_LOOSE_COMPRESSED",
    "FftType": "FFT IFFT RFFT IRFFT",
    "Precision": "DEFAULT HIGH HIGHEST",
    "RandomAlgorithm": "RNG_DEFAULT RNG_THREE_FRY RNG_PHILOX",
    "RandomDistribution": "RNG_INVALID RNG_UNIFORM RNG_NORMAL",
    "Transpose": "TRANSPOSE_INVALID NO_TRANSPOSE TRANSPOSE ADJOINT",
    "TriState": "TRI_STATE_UNSPECIFIED TRI_STATE_TRUE TRI_STATE_FALSE",
}
_OPAQUE = ("ignored", "shape", "floats", "doubles", "bools")


class Field(NamedTuple):
    """One field of a protobuf message."""

    number: int
    name: str
    type: str
    repeated: bool


def _field(number: str, name: str, type_: str) -> Field:
    return Field(int(number), name, type_.removesuffix("[]"), type_.endswith("[]"))


ENUMS: Mapping[str, list[str]] = {name: values.split() for name, values in _ENUMS.items()}
MESSAGES: Mapping[str, list[Field]] = {
    name: [_field(*entry.split()) for entry in fields.split(",") if entry] for name, fields in _MESSAGES.items()
}


@functools.cache
def message_classes() -> Mapping[str, Any]:
    """Return a protobuf class for each message."""
    return _classes(MESSAGES, "proto3")


def partial_classes(wanted: Mapping[str, Collection[str]]) -> Mapping[str, Any]:
    """Return classes that know only the `wanted` fields of the `wanted` messages, for editing a proto in place.

    Protobuf carries all other fields through as unknown ones. Under its proto2 rules, an empty field survives too.
    """
    subset = {name: [field for field in MESSAGES[name] if field.name in wanted[name]] for name in wanted}
    return _classes(subset, "proto2")


def _classes(messages: Mapping[str, list[Field]], syntax: str) -> Mapping[str, Any]:
    file = descriptor_pb2.FileDescriptorProto(name="hlo.proto", package="hlo", syntax=syntax)
    for name, fields in messages.items():
        message = file.message_type.add(name=name)
        for field in fields:
            entry = message.field.add(name=field.name, number=field.number)
            entry.label = entry.LABEL_REPEATED if field.repeated else entry.LABEL_OPTIONAL
            if field.type in MESSAGES:
                entry.type, entry.type_name = entry.TYPE_MESSAGE, f".hlo.{field.type}"
            elif field.type in ENUMS or field.type == "ignored_enum":
                entry.type = entry.TYPE_INT32
            else:
                entry.type = entry.TYPE_BYTES if field.type in _OPAQUE else getattr(entry, f"TYPE_{field.type.upper()}")
    pool = descriptor_pool.DescriptorPool()  # A private pool, since TensorFlow registers XLA's in the default one.
    pool.Add(file)
    return {name: message_factory.GetMessageClass(pool.FindMessageTypeByName(f"hlo.{name}")) for name in messages}
