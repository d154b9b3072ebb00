"""The LLVM text of an exported model's one function: it checks the CPU, finds memory, fills a frame, and calls.

It is text because it is made of what the kernel IR has no need of: mutable globals, linkage and calls into libc.
"""

import enum
from collections.abc import Mapping, Sequence
from typing import Any

from emitters.indexing.sizes import aligned
from hlokiln.format import abi, targets
from hlokiln.format.abi import Frame

_MOST_THREADS = 1024


class Status(enum.IntEnum):
    OK = 0
    OUT_OF_MEMORY = 1
    UNSUPPORTED_CPU = 2


# For each leaf of CPUID, the features' bits in ECX:EBX.
_CPUID_BITS = {
    1: {"sse3": 32, "ssse3": 41, "fma": 44, "cx16": 45, "sse4.1": 51, "sse4.2": 52, "movbe": 54, "popcnt": 55}
    | {"xsave": 59, "avx": 60, "f16c": 61},  # The bit for XSAVE is the one that says that the system has enabled it.
    7: {"bmi": 3, "avx2": 5, "bmi2": 8, "avx512f": 16, "avx512dq": 17, "avx512cd": 28, "avx512bw": 30, "avx512vl": 31},
    0x80000001: {"sahf": 32, "lzcnt": 37},
}
_SAVED_REGISTERS = {"avx": 0x06, "avx512f": 0xE0}  # The bits of XCR0.

# Assembled ahead, since LLVM has a parser for assembly only on a machine of the same architecture:
# push rbx; mov eax, edi; xor ecx, ecx; cpuid; mov eax, ebx; shl rcx, 32; or rax, rcx; pop rbx; ret
_CPUID = bytes.fromhex("53 89f8 31c9 0fa2 89d8 48c1e120 4809c8 5b c3")

# The pool and its `once` are weak, so that the linker keeps one of each for all the models of one runtime.
_LOADER = """
@{shared}.pool = weak global [{pool_size} x i8] zeroinitializer, align 64
@{shared}.once = weak global i32 0
@export.once = internal global i32 0
@export.runnable = internal global i1 false
@export.idle = internal global ptr null
@export.constants = internal constant {constants}, align 64
@export.variable = private constant {variable}
@export.quota_file = private constant {quota_file}
@export.read = private constant {read}
@export.two_numbers = private constant {two_numbers}

declare i32 @pthread_once(ptr, ptr)
declare i32 @pthread_atfork(ptr, ptr, ptr)
declare i32 @sched_getaffinity(i32, i64, ptr)
declare ptr @getenv(ptr)
declare i64 @atol(ptr)
declare ptr @fopen(ptr, ptr)
declare i32 @fscanf(ptr, ptr, ...)
declare i32 @fclose(ptr)
declare ptr @aligned_alloc(i64, i64)
declare void @free(ptr)
declare ptr @memmove(ptr, ptr, i64)

; HLOKILN_THREADS, or else as many cores as the affinity mask and the container's quota allow.
define internal i64 @export.threads() {attributes} {{
entry:
  %mask = alloca i1024, align 8
  %quota = alloca i64
  %period = alloca i64
  %setting = call ptr @getenv(ptr @export.variable)
  %is_set = icmp ne ptr %setting, null
  br i1 %is_set, label %parse, label %affinity
parse:
  %chosen = call i64 @atol(ptr %setting)
  %others = sub i64 %chosen, 1
  %is_valid = icmp ult i64 %others, {most_threads}
  br i1 %is_valid, label %done, label %affinity
affinity:
  store i1024 1, ptr %mask, align 8
  call i32 @sched_getaffinity(i32 0, i64 128, ptr %mask)
  %bits = load i1024, ptr %mask, align 8
  %count = call i1024 @llvm.ctpop(i1024 %bits)
  %cores = trunc i1024 %count to i64
  %file = call ptr @fopen(ptr @export.quota_file, ptr @export.read)
  %is_open = icmp ne ptr %file, null
  br i1 %is_open, label %scan, label %done
scan:
  %numbers = call i32 (ptr, ptr, ...) @fscanf(ptr %file, ptr @export.two_numbers, ptr %quota, ptr %period)
  call i32 @fclose(ptr %file)
  %has_quota = icmp eq i32 %numbers, 2
  br i1 %has_quota, label %limit, label %done
limit:
  %time = load i64, ptr %quota
  %in_each = load i64, ptr %period
  %less = sub i64 %time, 1
  %whole = udiv i64 %less, %in_each
  %allowed = add i64 %whole, 1
  %limited = call i64 @llvm.umin(i64 %cores, i64 %allowed)
  br label %done
done:
  %threads = phi i64 [%chosen, %parse], [%cores, %affinity], [%cores, %scan], [%limited, %limit]
  ret i64 %threads
}}

; A child has none of the threads, and starts its own. Their number, the first word, stays.
define internal void @export.after_fork() {attributes} {{
  %state = getelementptr i64, ptr @{shared}.pool, i64 1
  %size = sub i64 {pool_size}, 8
  call void @llvm.memset(ptr %state, i8 0, i64 %size, i1 false)
  ret void
}}

define internal void @export.start_pool() {attributes} {{
  %threads = call i64 @export.threads()
  store i64 %threads, ptr @{shared}.pool
  call i32 @pthread_atfork(ptr null, ptr null, ptr @export.after_fork)
  ret void
}}

define internal void @export.start() {attributes} {{
  %runnable = call i1 @export.is_runnable()
  store i1 %runnable, ptr @export.runnable
  call i32 @pthread_once(ptr @{shared}.once, ptr @export.start_pool)
  ret void
}}

; An aliased parameter is found in its result's memory.
define internal void @export.alias(ptr %parameters, i64 %from, ptr %results, i64 %to, i64 %size) {attributes} {{
  %source_place = getelementptr ptr, ptr %parameters, i64 %from
  %source = load ptr, ptr %source_place
  %target_place = getelementptr ptr, ptr %results, i64 %to
  %target = load ptr, ptr %target_place
  %is_in_place = icmp eq ptr %source, %target
  br i1 %is_in_place, label %done, label %copy
copy:
  call ptr @memmove(ptr %target, ptr %source, i64 %size)
  br label %done
done:
  ret void
}}

; One call's arena and scratch are kept for the next, with no lock that a fork could leave held.
define i32 @{function}(ptr %parameters, ptr %results{seed_parameter}) {attributes} {{
entry:
  %frame = alloca [{frame_words} x ptr]
  %seed_place = alloca i64
  call i32 @pthread_once(ptr @export.once, ptr @export.start)
  %runnable = load i1, ptr @export.runnable
  br i1 %runnable, label %reuse, label %refuse
refuse:
  ret i32 {status.UNSUPPORTED_CPU}
reuse:
  %kept = atomicrmw xchg ptr @export.idle, ptr null acq_rel
  %is_kept = icmp ne ptr %kept, null
  br i1 %is_kept, label %run, label %allocate
allocate:
  %threads = load i64, ptr @{shared}.pool
  %scratch_size = mul i64 %threads, {scratch_stride}
  %size = add i64 %scratch_size, {arena_size}
  %fresh = call ptr @aligned_alloc(i64 64, i64 %size)
  %has_memory = icmp ne ptr %fresh, null
  br i1 %has_memory, label %run, label %fail
fail:
  ret i32 {status.OUT_OF_MEMORY}
run:
  %arena = phi ptr [%kept, %reuse], [%fresh, %allocate]
  %scratch = getelementptr i8, ptr %arena, i64 {arena_size}
  {fill_frame}
  call void @{entry}(ptr %frame)
  %spare = atomicrmw xchg ptr @export.idle, ptr %arena acq_rel
  call void @free(ptr %spare)
  ret i32 {status.OK}
}}
"""


def text(
    function: str, shared: str, manifest: Mapping[str, Any], sizes: Mapping[str, Sequence[int]], constants: memoryview
) -> str:
    """`function` is the name to export, and `shared` begins the names of what models share."""
    stride, is_x86 = aligned(manifest["scratch_bytes_per_thread"]), manifest["target"].startswith("x86")
    words = {
        Frame.LAUNCH: f"ptr @{abi.LAUNCH}",
        Frame.POOL: f"ptr @{shared}.pool",
        Frame.SCRATCH: "ptr %scratch",
        Frame.SCRATCH_STRIDE: f"i64 {stride}",
        Frame.ARENA: "ptr %arena",
        Frame.CONSTANTS: "ptr @export.constants",
    }
    frame, lines = [words[word] for word in Frame], []
    for side in ("parameters", "results"):
        for number in range(len(sizes[side])):
            lines.append(f"%{side}.{number}.place = getelementptr ptr, ptr %{side}, i64 {number}")
            lines.append(f"%{side}.{number} = load ptr, ptr %{side}.{number}.place")
            frame.append(f"ptr %{side}.{number}")
        if side == "parameters" and manifest["takes_seed"]:
            lines.append("store i64 %seed, ptr %seed_place")
            frame.append("ptr %seed_place")
    for number, word in enumerate(frame):
        lines += [f"%word.{number} = getelementptr ptr, ptr %frame, i64 {number}", f"store {word}, ptr %word.{number}"]
    for alias in manifest["aliases"]:
        source, target, size = alias["parameter"], alias["result"], sizes["results"][alias["result"]]
        lines.append(f"call void @export.alias(ptr %parameters, i64 {source}, ptr %results, i64 {target}, i64 {size})")

    # The loader must run on a CPU that the model cannot.
    attributes = 'nounwind "target-cpu"="x86-64" "target-features"="+xsave"' if is_x86 else "nounwind"
    return _cpu_check(targets.CPU_FEATURES[manifest["target"]], attributes) + _LOADER.format(
        function=function,
        shared=shared,
        entry=abi.ENTRY,
        attributes=attributes,
        status=Status,
        most_threads=_MOST_THREADS,
        pool_size=abi.pool_size(_MOST_THREADS),
        arena_size=aligned(manifest["arena_bytes"]),
        scratch_stride=stride,
        frame_words=len(frame),
        fill_frame="\n  ".join(lines),
        seed_parameter=", i64 %seed" if manifest["takes_seed"] else "",
        constants=_bytes(constants),
        variable=_bytes(b"HLOKILN_THREADS\0"),
        quota_file=_bytes(b"/sys/fs/cgroup/cpu.max\0"),
        read=_bytes(b"re\0"),
        two_numbers=_bytes(b"%ld %ld\0"),
    )


def _cpu_check(features: Sequence[str], attributes: str) -> str:
    """`i1 @export.is_runnable()`. XCR0 comes last, since reading it traps unless CPUID has said that it is there."""
    leaves = {feature: leaf for leaf, bits in _CPUID_BITS.items() for feature in bits}
    needed: dict[str, int] = {}
    for feature in features:
        call = f"@export.cpuid(i32 u{leaves[feature]:#x})"
        needed[call] = needed.get(call, 0) | 1 << _CPUID_BITS[leaves[feature]][feature]
    if saved := sum(_SAVED_REGISTERS.get(feature, 0) for feature in features):
        needed["@llvm.x86.xgetbv(i32 0)"] = saved
    checks = "".join(
        f"""
  %bits.{number} = call i64 {call}
  %found.{number} = and i64 %bits.{number}, {mask}
  %has.{number} = icmp eq i64 %found.{number}, {mask}
  br i1 %has.{number}, label %next.{number}, label %no
next.{number}:"""
        for number, (call, mask) in enumerate(needed.items())
    )
    cpuid = (
        f"define internal i64 @export.cpuid(i32 %leaf) nounwind noinline prologue {_bytes(_CPUID)} {{ unreachable }}"
    )
    return f"""
{cpuid if features else ""}
define internal i1 @export.is_runnable() {attributes} {{{checks}
  ret i1 true
no:
  ret i1 false
}}
"""


def _bytes(data: bytes | memoryview) -> str:
    escaped = "\\" + data.hex("\\") if data else ""
    return f'[{len(data)} x i8] c"{escaped}"'
