"""A valid use of every opcode, and of each attribute, as bodies for `support.entry`."""

from emitters.hlo.opcodes import GROUPS, OPCODES
from emitters.hlo.rules.elementwise import uniform
from emitters.hlo.shapes import Kind

ZERO = "zero = f32[] constant(0)"
NORM = "x:f32[4,3]; s:f32[3]"
ON_THE_FEATURES = "epsilon=0.001, feature_index=1"

SAMPLES = {
    "abs": "x:c64[3]; y = f32[3] abs(x)",
    "real": "x:c64[3]; y = f32[3] real(x)",
    "imag": "x:c128[3]; y = f64[3] imag(x)",
    "complex": "x:f32[3]; y = c64[3] complex(x, x)",
    "is-finite": "x:bf16[3]; y = pred[3] is-finite(x)",
    "compare": "x:f32[3]; y = pred[3] compare(x, x), direction=LT, type=TOTALORDER",
    "compare integers": "x:u8[3]; y = pred[3] compare(x, x), direction=GE",
    "select": "p:pred[3]; x:f32[3]; y = f32[3] select(p, x, x)",
    "clamp": "b:f32[]; x:f32[3]; y = f32[3] clamp(b, x, b)",
    "convert": "x:f32[3]; y = s4[3] convert(x)",
    "stochastic-convert": "x:f32[3]; r:u32[3]; y = s8[3] stochastic-convert(x, r)",
    "reduce-precision": "x:f32[3]; y = f32[3] reduce-precision(x), exponent_bits=5, mantissa_bits=10",
    "constant": "y = f32[2,3]{0,1} constant({{1, -0.0, inf}, {1e-45, nan, 0.1}})",
    "constant tuple": "y = (s64[], (pred[2], c64[1])) constant((-9223372036854775808, ({true, false}, {(1, -2)})))",
    "constant narrow": "y = (s4[2], u2[], f16[], bf16[1], u64[]) "
    "constant(({-8, 7}, 3, 0.1, {-3}, 9223372036854775807))",
    "iota": "y = s32[2,3] iota(), iota_dimension=1",
    "broadcast": "x:f32[3]; y = f32[2,3] broadcast(x), dimensions={1}",
    "reshape": "x:f32[6]; y = f32[2,3] reshape(x)",
    "bitcast": "x:f32[2,3]{0,1}; y = f32[3,2]{1,0} bitcast(x)",
    "bitcast-convert": "x:f32[3]; y = u8[3,4] bitcast-convert(x)",
    "bitcast-convert wider": "x:u16[3,2]; y = f32[3] bitcast-convert(x)",
    "transpose": "x:f32[2,3,4]; y = f32[4,2,3] transpose(x), dimensions={2,0,1}",
    "reverse": "x:f32[2,3]; y = f32[2,3] reverse(x), dimensions={1}",
    "copy": "x:f32[2,3]; y = f32[2,3]{0,1} copy(x)",
    "slice": "x:f32[5,7]; y = f32[2,3] slice(x), slice={[1:3], [0:7:3]}",
    "pad": f"x:f32[2,3]; {ZERO}; y = f32[5,4] pad(x, zero), padding=1_2x-1_0_1",
    "concatenate": "x:f32[2,3]; z:f32[2,1]; y = f32[2,4] concatenate(x, z), dimensions={1}",
    "dynamic-slice": "x:f32[5,7]; i:s32[]; y = f32[2,3] dynamic-slice(x, i, i), dynamic_slice_sizes={2,3}",
    "dynamic-update-slice": "x:f32[5,7]; u:f32[2,3]; i:u8[]; y = f32[5,7] dynamic-update-slice(x, u, i, i)",
    "gather": "x:f32[2,5,7]; i:s32[2,4,1]; y = f32[2,4,3] gather(x, i), offset_dims={2}, collapsed_slice_dims={1}, "
    "start_index_map={1}, operand_batching_dims={0}, start_indices_batching_dims={0}, index_vector_dim=2, "
    "slice_sizes={1,1,3}",
    "scatter": "x:f32[2,5,7]; i:s32[2,4,1]; u:f32[2,4,3]; y = f32[2,5,7] scatter(x, i, u), update_window_dims={2}, "
    "inserted_window_dims={1}, scatter_dims_to_operand_dims={1}, input_batching_dims={0}, "
    "scatter_indices_batching_dims={0}, index_vector_dim=2, to_apply=add",
    "get-dimension-size": "x:f32[2,3]; y = s32[] get-dimension-size(x), dimensions={1}",
    "set-dimension-size": "x:f32[2,3]; n = s32[] constant(3); y = f32[2,3] set-dimension-size(x, n), dimensions={1}",
    "map": "x:f32[2,3]; y = pred[2,3] map(x, x), dimensions={0,1}, to_apply=less",
    "reduce": f"x:f32[2,3]; {ZERO}; y = f32[2] reduce(x, zero), dimensions={{1}}, to_apply=add",
    "reduce-window": f"x:f32[5,7]; {ZERO}; y = f32[3,11] reduce-window(x, zero), "
    "window={size=2x2 stride=2x1 pad=0_1x0_0 lhs_dilate=1x2 rhs_dilate=1x2}, to_apply=add",
    "scan": f"x:f32[6]; {ZERO}; y = (f32[6], f32[]) scan(x, zero), dimensions={{0}}, num_carries=1, "
    "is_reverse=true, is_associative=true, to_apply=step",
    "select-and-scatter": f"x:f32[6]; s:f32[3]; {ZERO}; y = f32[6] select-and-scatter(x, s, zero), "
    "window={size=2 stride=2}, select=less, scatter=add",
    "dot": "x:bf16[2,3,4]; w:bf16[4,2,5]; y = f32[2,3,5] dot(x, w), lhs_batch_dims={0}, rhs_batch_dims={1}, "
    "lhs_contracting_dims={2}, rhs_contracting_dims={0}, algorithm=dot_bf16_bf16_f32",
    "convolution": "x:f32[1,5,7,4]; w:f32[6,2,2,3]; y = f32[1,6,3,5] convolution(x, w), "
    "window={size=2x3 stride=2x1 pad=0_1x0_0 rhs_reversal=0x1}, dim_labels=b01f_oi01->bf01, feature_group_count=2",
    "convolution batch groups": "x:f32[4,5,3]; w:f32[2,3,6]; y = f32[2,4,6] convolution(x, w), window={size=2}, "
    "dim_labels=b0f_0io->b0f, batch_group_count=2, operand_precision={highest,default}",
    "sort": "x:f32[2,3]; y = f32[2,3] sort(x), dimensions={0}, to_apply=less",
    "topk": "x:f32[2,5]; y = (f32[2,3], s32[2,3]) topk(x), k=3, largest=false",
    "parameter": "x:(f32[2,3]{0,1}, (s32[], token[]))",
    "tuple": "x:f32[3]; e = () tuple(); y = (f32[3], ()) tuple(x, e)",
    "get-tuple-element": "x:(f32[3], s32[]); y = s32[] get-tuple-element(x), index=1",
    "call": "x:f32[]; y = f32[] call(x, x), to_apply=add",
    "fusion": "x:f32[]; y = f32[] fusion(x), kind=kLoop, calls=negate",
    "while": "x = f32[] constant(inf); y = f32[] while(x), condition=finite, body=negate",
    "conditional": "p:pred[]; x:f32[]; y = f32[] conditional(p, x, x), true_computation=negate, "
    "false_computation=negate",
    "conditional indexed": "i:s32[]; x:f32[]; y = pred[] conditional(i, x), branch_computations={finite}",
    "opt-barrier": "x:f32[3]; y = f32[3] opt-barrier(x)",
    "domain": 'x:f32[3]; y = f32[3] domain(x), domain={kind="sharding", entry={replicated}, exit={replicated}}',
    "after-all": "t:token[]; y = token[] after-all(t, t)",
    "add-dependency": "x:f32[3]; t = token[] after-all(); y = f32[3] add-dependency(x, t)",
    "copy-start": "x:f32[3]; s = (f32[3], f32[3], u32[]) copy-start(x); y = f32[3] copy-done(s)",
    "partition-id": "y = u32[] partition-id()",
    "replica-id": "y = u32[] replica-id()",
    "all-reduce": "x:f32[3]; y = (f32[3], f32[3]) all-reduce(x, x), replica_groups={{0}}, to_apply=add",
    "all-gather": "x:f32[3]; y = f32[3] all-gather(x), replica_groups=[1,1]<=[1], dimensions={0}",
    "reduce-scatter": "x:f32[3]; y = f32[3] reduce-scatter(x), replica_groups={}, dimensions={0}, to_apply=add",
    "all-to-all": "x:f32[3]; y = f32[3] all-to-all(x), replica_groups={}, dimensions={0}",
    "all-to-all tuple": "x:f32[3]; y = (f32[3]) all-to-all(x), replica_groups={}",
    "collective-broadcast": "x:f32[3]; y = f32[3] collective-broadcast(x), replica_groups={}",
    "collective-permute": "x:f32[3]; y = f32[3] collective-permute(x), source_target_pairs={{0,0}}",
    "batch-norm-inference": f"{NORM}; y = f32[4,3] batch-norm-inference(x, s, s, s, s), {ON_THE_FEATURES}",
    "batch-norm-training": f"{NORM}; y = (f32[4,3], f32[3], f32[3]) batch-norm-training(x, s, s), {ON_THE_FEATURES}",
    "batch-norm-grad": f"{NORM}; y = (f32[4,3], f32[3], f32[3]) batch-norm-grad(x, s, s, s, x), {ON_THE_FEATURES}",
    "cholesky": "x:f32[2,3,3]; y = f32[2,3,3] cholesky(x), lower=true",
    "triangular-solve": "a:f32[3,3]; b:f32[3,2]; y = f32[3,2] triangular-solve(a, b), left_side=true, lower=true, "
    "unit_diagonal=true, transpose_a=ADJOINT",
    "fft": "x:f32[2,6]; y = c64[2,4] fft(x), fft_type=RFFT, fft_length={6}",
    "fft inverse": "x:c128[2,4]; y = f64[2,7] fft(x), fft_type=IRFFT, fft_length={2,7}",
    "rng": "x:f32[]; y = f32[3] rng(x, x), distribution=rng_normal",
    "rng-bit-generator": "s:u64[2]; y = (u64[2], u32[5]) rng-bit-generator(s), algorithm=rng_philox",
    "custom-call Sharding": 'x:f32[3]; y = f32[3] custom-call(x), custom_call_target="Sharding"',
    "custom-call Shardy": 'x:f32[3]; y = () custom-call(x), custom_call_target="xla.sdy.ShardingGroup"',
    "custom-call LU": 'x:f32[4,3]; y = (f32[4,3], s32[3], s32[4]) custom-call(x), custom_call_target="LuDecomposition"',
    "custom-call Qr": 'x:f32[4,3]; y = (f32[4,3], f32[3]) custom-call(x), custom_call_target="Qr"',
    "custom-call Householder": "x:f32[4,3]; t:f32[2]; y = f32[4,3] custom-call(x, t), "
    'custom_call_target="ProductOfElementaryHouseholderReflectors"',
    "custom-call Eigh": 'x:c64[3,3]; y = (c64[3,3], f32[3]) custom-call(x), custom_call_target="Eigh", '
    'backend_config="1,1,15,1e-6"',
}

for _name in sorted(GROUPS["Elementwise"]):
    if OPCODES[_name].rule is uniform:
        _shape = "f32[3]" if Kind.FLOAT in OPCODES[_name].kinds else "s32[3]"
        SAMPLES[_name] = f"x:{_shape}; y = {_shape} {_name}({', '.join('x' * OPCODES[_name].operands)})"
