"""The verifier refuses ill-formed modules. Most cases take a valid sample and change one thing in it."""

import re

import pytest

from emitters import limits
from emitters.hlo import canonical
from emitters.hlo.printer import print_module
from emitters.hlo.readers import read
from emitters.hlo.verifier import verify
from hlokiln.errors import InvalidModule, ModuleError, ModuleTooLarge, UnsupportedModule
from tests.emitters.hlo.samples import SAMPLES
from tests.emitters.hlo.support import encoded, entry, verified

# Each case is a sample's name, the text to replace in it, the replacement, and a pattern for the refusal.
INVALID = [
    ("add", "(x, x)", "(x)", "takes 2 operands, not 1"),
    ("add", "x:f32[3]", "x:(f32[3])", "must be an array"),
    ("add", "y = f32[3] add(x, x)", "z:f64[3]; y = f32[3] add(x, z)", "the same shape"),
    ("and", "s32", "f32", "not defined on f32"),
    ("sine", "f32", "s32", "not defined on s32"),
    ("subtract", "f32", "pred", "not defined on pred"),
    ("floor", "f32", "c64", "not defined on c64"),
    ("complex", "x:f32", "x:f16", "f32 or f64"),
    ("select", "p:pred[3]", "p:pred[1]", "the condition"),
    ("select", "(p, x, x)", "(p, x, p)", "third operand"),
    ("clamp", "b:f32[]", "b:f32[2]", "lower bound"),
    ("convert", "s4[3]", "token[]", "must be an array"),
    ("stochastic-convert", "u32", "u16", "must be u32"),
    ("reduce-precision", "exponent_bits=5", "exponent_bits=0", "exponent_bits"),
    ("reduce-precision", "mantissa_bits=10", "mantissa_bits=-1", "mantissa_bits"),
    ("bitcast-convert", "u8", "pred", "cannot be read as pred"),
    ("bitcast-convert", "u8", "f6e2m3fn", "cannot be read as f6e2m3fn"),
    ("bitcast-convert wider", "[3,2]", "[3,4]", "last dimension"),
    ("bitcast", "[3,2]", "[3,3]", "different sizes"),
    ("iota", "dimension=1", "dimension=2", r"must be in \[0, 2\)"),
    ("broadcast", "{1}", "{0}", "the operand must be f32"),
    ("broadcast", "{1}", "{}", "must have 1 entry,"),
    ("reshape", "[6]", "[7]", "numbers of elements"),
    ("transpose", "{2,0,1}", "{2,0,0}", "must not repeat"),
    ("reverse", "{1}", "{-1}", "must be in"),
    ("slice", "[1:3]", "[4:6]", "not within"),
    ("slice", ":3]}", ":0]}", "stride must be positive"),
    ("pad", "0_1", "0_-1", "interior"),
    ("pad", "1_2x", "1_-9x", "size -6"),
    ("pad", "(x, zero)", "(x, x)", "padding value"),
    ("concatenate", "z:f32[2,1]", "z:f32[3,1]", "cannot be joined"),
    ("concatenate", "{1}", "{0,1}", "one dimension"),
    ("dynamic-slice", "(x, i, i)", "(x, i)", "start indices"),
    ("dynamic-slice", "i:s32[]", "i:f32[]", "integer"),
    ("dynamic-slice", "i:s32[]", "i:s32[1]", "each start index"),
    ("dynamic-slice", "[5,7]", "[5,2]", "must fit"),
    ("dynamic-update-slice", "u:f32[2,3]", "u:f32[6,3]", "must fit"),
    ("dynamic-update-slice", "u:f32", "u:f64", "the update"),
    ("gather", "i:s32", "i:f32", "integer"),
    ("gather", "[2,4,1]", "[2,4,2]", "the length of an index vector"),
    ("gather", "[2,4,1]", "[3,4,1]", "equal sizes"),
    ("gather", "index_map={1}", "index_map={0}", "must not repeat"),
    ("gather", "vector_dim=2", "vector_dim=4", "index_vector_dim"),
    ("gather", "indices_batching_dims={0}", "indices_batching_dims={2}", "must not include"),
    ("gather", "{1,1,3}", "{1,2,3}", "0 or 1"),
    ("gather", "{1,1,3}", "{1,1,8}", "must fit"),
    ("gather", "offset_dims={2}", "offset_dims={3}", "offset_dims"),
    ("scatter", "(x, i, u)", "(x, x, i, u)", "an update for each"),
    ("scatter", "u:f32[2,4,3]", "u:f32[2,4,8]", "must fit"),
    ("scatter", "u:f32[2,4,3]", "u:f32[2,5,3]", "a window for each"),
    ("scatter", "u:f32", "u:s32", "the update"),
    ("scatter", "update_window_dims={2}", "update_window_dims={}", "update_window_dims"),
    ("scatter", "=add", "=less", "the result of computation 'less'"),
    ("map", "(x, x)", "(x)", "must have 1 parameter,"),
    ("reduce", "(x, zero)", "(x, x)", "initial value"),
    ("reduce", "(x, zero)", "(x, x, zero)", "an initial value for each"),
    ("reduce", "f32", "f64", "parameter 0 of computation 'add'"),
    ("reduce-window", "stride=2x1", "stride=0x1", "positive"),
    ("reduce-window", "stride=2x1", "rhs_reversal=1x0", "reversed"),
    ("reduce-window", "[5,7]", "[5]", "the window must have 1"),
    ("select-and-scatter", "s:f32[3]", "s:f32[4]", "the source"),
    ("select-and-scatter", "select=less", "select=add", r"must be pred\[\]"),
    ("dot", "[4,2,5]", "[3,2,5]", "contracting dimensions have different sizes"),
    ("dot", "[4,2,5]", "[4,3,5]", "batch dimensions have different sizes"),
    ("dot", "lhs_contracting_dims={2}", "lhs_contracting_dims={0}", "must not repeat"),
    ("dot", "bf16[", "c64[", "cannot be f32"),
    ("convolution", "size=2x3", "size=2x2", "the kernel's"),
    ("convolution", "count=2", "count=4", "4 features"),
    ("convolution", "count=2", "count=-1", "must be positive"),
    ("convolution", "count=2", "count=2, batch_group_count=2", "only one of them may exceed 1"),
    ("convolution", "[6,2,2,3]", "[5,2,2,3]", "5 output features"),
    ("convolution", "->bf01", "->bf0", "output's dim_labels"),
    ("convolution batch groups", "[4,5,3]", "[3,5,3]", "a batch of 3"),
    ("sort", "=less", "=add", r"must be pred\[\]"),
    ("sort", "{0}", "{2}", "must be in"),
    ("topk", "k=3", "k=6", "k must be"),
    ("get-tuple-element", "index=1", "index=2", "out of range for a tuple of length 2"),
    ("call", "(x, x)", "(x)", "must have 1 parameter,"),
    ("while", "condition=finite", "condition=negate", r"must be pred\[\]"),
    ("while", "body=negate", "body=finite", r"must be f32\[\]"),
    ("conditional", "false_computation=negate", "false_computation=finite", "the result of computation 'finite'"),
    ("conditional indexed", "i:s32", "i:s64", "branch index"),
    ("conditional indexed", "i:s32", "i:pred", "2 branches"),
    ("conditional indexed", "(i, x)", "(i, x, x)", "has 2 for 1 branch"),
    ("add-dependency", "(x, t)", "(x, x)", "token"),
    ("copy-start", "copy-done(s)", "copy-done(x)", "must be a copy-start"),
    ("batch-norm-training", "feature_index=1", "feature_index=0", "operand 1"),
    ("batch-norm-grad", "s, x)", "s, s)", "gradient"),
    ("cholesky", "[2,3,3]", "[2,3,4]", "square"),
    ("triangular-solve", "left_side=true", "left_side=false", "triangular operand"),
    ("fft", "{6}", "{7}", "the operand must be"),
    ("fft", "{6}", "{}", "1 to 3"),
    ("fft", "x:f32", "x:f16", "f32, f64"),
    ("fft inverse", "{2,7}", "{2,8}", "the operand must be"),
    ("rng", "f32", "s32", "normal distribution"),
    ("rng", "x:f32[]", "x:f32[3]", "each operand"),
    ("rng-bit-generator", "u64[2]", "u64[1]", "the state"),
    ("custom-call Qr", "(x)", "(x, x)", "takes 1 operand, not 2"),
    ("custom-call Householder", "t:f32[2]", "t:f32[4]", "reflectors"),
    ("custom-call Eigh", "1,1,15,1e-6", "fast", "backend_config"),
]
UNSUPPORTED = [
    ("set-dimension-size", "constant(3)", "constant(2)", "dynamic shapes"),
    ("set-dimension-size", "constant(3)", "parameter(1)", "dynamic shapes"),
    ("all-gather", "y = f32[3]", "y = f32[6]", "one device"),
    ("all-to-all tuple", "(x)", "(x, x)", "one device"),
    ("collective-permute", "{0,0}", "{0,1}", "one device"),
    ("custom-call Sharding", "y = f32[3]", "y = f32[1]", "one device"),
    ("gather", "{1,1,3}", "{1,0,3}", "undefined"),
    ("bitcast", "f32[2,3]{0,1}; y = f32", "c64[2,3]; y = f64", "use bitcast-convert"),
    ("bitcast", "f32[3,2]", "u8[3,8]", "use bitcast-convert"),
]
TOO_LARGE = [
    ("pad", "1_2x", "9000000000000000000_-8999999999999999997x", "the padding"),
    ("reduce-window", "stride=2x1", "stride=9000000000000000000x1", "the window"),
]


@pytest.mark.parametrize(
    ("error", "sample", "old", "new", "message"),
    [
        (error, *case)
        for error, cases in ((InvalidModule, INVALID), (UnsupportedModule, UNSUPPORTED), (ModuleTooLarge, TOO_LARGE))
        for case in cases
    ],
)
def test_a_broken_rule_is_refused_with_its_cause(error, sample, old, new, message):
    module = read(entry(SAMPLES[sample].replace(old, new)))
    with pytest.raises(error, match=f"instruction 'y' .*{message}"):
        verify(module)


@pytest.mark.parametrize("name", [name for name in SAMPLES if not re.match("constant|parameter|iota|.*Shardy", name)])
def test_a_wrong_result_shape_is_refused(name):
    with pytest.raises(ModuleError, match="instruction 'y'"):
        verified(entry(re.sub(r"y = (\(.*?\)|\S+) ", "y = (u2[9]) ", SAMPLES[name])))


def test_dead_code_is_verified_too():
    with pytest.raises(InvalidModule, match="instruction 'dead'"):
        verified(entry("x:f32[3]; dead = f32[4] negate(x); y = f32[3] negate(x)"))


@pytest.mark.parametrize(
    ("operand", "user", "message"),
    [
        ("() copy-start(x)", "copy-done(s)", "three elements"),
        ("s32[] get-dimension-size(x), dimensions={7}", "set-dimension-size(x, s), dimensions={0}", "must be in"),
        ("s32[] get-dimension-size(x), dimensions={}", "set-dimension-size(x, s), dimensions={0}", "one dimension"),
        ("s32[] get-dimension-size(), dimensions={0}", "set-dimension-size(x, s), dimensions={0}", "the constant 3"),
    ],
)
def test_inferring_a_shape_from_an_invalid_operand(operand, user, message):
    with pytest.raises(ModuleError, match=f"instruction 'y'.*{message}"):
        verified(entry(f"x:f32[3]; s = {operand}; y = {user}"))


def test_a_valid_set_dimension_size_does_not_hide_an_invalid_one_of_the_same_shapes():
    good = SAMPLES["set-dimension-size"]
    with pytest.raises(UnsupportedModule, match="instruction 'z'"):
        verified(entry(f"{good}; m = s32[] constant(1); z = f32[2,3] set-dimension-size(x, m), dimensions={{1}}"))


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ("entry_computation_layout={(f32[3])->(f32[3], f32[3])}", "must have 1 parameter,"),
        ("entry_computation_layout={(f32[3], f32[2])->f32[3]}", "the result of"),
        ("input_output_alias={ {0}: (2, {}) }", "does not exist"),
        ("input_output_alias={ {}: (0, {}) }", "not a tuple"),
        ("input_output_alias={ {0}: (1, {}) }", "cannot alias"),
        ("input_output_alias={ {0}: (0, {}), {1}: (0, {}) }", "aliased or donated twice"),
        ("input_output_alias={ {0}: (0, {}) }, buffer_donor={ (0, {}) }", "aliased or donated twice"),
        ("buffer_donor={ (-1, {}) }", "does not exist"),
    ],
)
def test_an_inconsistent_calling_convention_is_refused(header, message):
    with pytest.raises(InvalidModule, match=f"entry computation 'main'.*{message}"):
        verified(entry("x:f32[3]; z:f32[2]; y = (f32[3], f32[3]) tuple(x, x)", f", {header}"))


def nested_calls(depth, call):
    """Return a module of `depth` computations, each of which calls the one before it by the instructions `call`."""
    levels = [f"c{n + 1} {{ x = f32[] parameter(0)  {call.format(f'c{n}')} }}" for n in range(depth)]
    return "\n".join(["c0 { x = f32[] parameter(0) }", *levels])


def test_no_recursion_over_long_chains_or_deep_calls():
    chain = "; ".join(["x0:f32[]", *(f"x{n + 1} = f32[] negate(x{n})" for n in range(5000))])
    for text in (entry(chain), nested_calls(3000, "y = f32[] call(x), to_apply={}")):
        data = encoded(text)
        assert encoded(print_module(canonical.decode(data))) == data


def test_nested_computations_are_limited():
    verified(nested_calls(limits.NESTING, "y = f32[] map(x), to_apply={}"))
    with pytest.raises(ModuleTooLarge, match="nest deeper"):
        verified(nested_calls(limits.NESTING + 1, "y = f32[] map(x), to_apply={}"))


def test_calls_that_multiply_are_refused_without_inlining():
    with pytest.raises(ModuleTooLarge, match="inlining"):
        verified(nested_calls(200, "y = f32[] call(x), to_apply={0}  z = f32[] call(y), to_apply={0}"))


def test_inferred_tuples_that_multiply_are_refused():
    with pytest.raises(ModuleTooLarge, match="elements"):
        verified(entry("; ".join(["t0:f32[]", *(f"t{n + 1} = tuple(t{n}, t{n})" for n in range(30))])))
