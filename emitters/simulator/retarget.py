"""Rewrites the LLVM text that goes to the NVPTX back end so that it runs on a CPU, under the simulator's runtime.

Nothing that a kernel computes is changed. The GPU's intrinsics become calls of their stand-ins, shared memory becomes
an ordinary array, and a check goes before each access to memory.
"""

import re
from typing import NamedTuple

from emitters.gpu.grid import SHARED_BYTES
from emitters.simulator import fibres

DIRECTORY = "simulator.directory"
"""An array of addresses: the runtime's entry, shared memory, each kernel's entry, and then each constant table."""

_TYPE = r"(?:<(?P<lanes>\d+) x )?(?P<type>i\d+|half|float|double|ptr)"
_ADDRESS = r"ptr (?P<address>[%@][\w.]+)"
_ACCESSES = [
    re.compile(rf"  (?:\S+ = load|store) (?:atomic )?{_TYPE}.*, {_ADDRESS}[^,]*, align (?P<alignment>\d+)$"),
    re.compile(rf"  \S+ = (?:cmpxchg|atomicrmw \w+) {_ADDRESS}, {_TYPE}"),
]
_INTRINSIC = re.compile(r"call (\w+) @(llvm\.nvvm\.[\w.]+)\((\)?)")
_KERNEL = re.compile(r"^define ptx_kernel void @(\w+)\((.*)\) #0 \{$", re.MULTILINE)
_SHARED = re.compile(r"^@(\w+)_shared = .* \[(\d+) x i8\].*$", re.MULTILINE)
_TABLE = re.compile(rf"^(@table\.\d+) = .* constant \[(?P<count>\d+) x {_TYPE}\]", re.MULTILINE)
_LOCAL = re.compile(r"%s\d+")
_BITS = {"half": 16, "float": 32, "double": 64, "ptr": 64}


class Retargeted(NamedTuple):
    text: str
    shared_bytes: dict[str, int]
    """By kernel, in the directory's order."""
    table_bytes: list[int]


def retarget(program: str) -> Retargeted:
    kernels, tables, shared = _KERNEL.findall(program), list(_TABLE.finditer(program)), dict(_SHARED.findall(program))
    text = re.sub(r"addrspacecast \(ptr addrspace\(3\) @\w+ to ptr\)", "@shared", _SHARED.sub("", program))
    text = _KERNEL.sub(r"define internal void @\1(\2) #0 {", text).replace('syncscope("device") ', "")
    text = re.sub(r'target triple = ".*"', f'target triple = "{fibres.HOST.triple}"', text)
    declarations = {f"declare void @{fibres.CHECK}(ptr, i64, i64, i64)", f"declare void @{fibres.GIVE_WAY}()"}
    lines = [_instrumented(line, number, declarations) for number, line in enumerate(text.split("\n"), 1)]
    addresses = [f"@{fibres.RUN}", "@shared", *(f"@{name}.entry" for name, _ in kernels), *(each[1] for each in tables)]
    lines += [
        *sorted(declarations),
        f"declare void @{fibres.RUN}(ptr)",
        f"@shared = internal global [{SHARED_BYTES} x i8] zeroinitializer, align 16",
        f"@{DIRECTORY} = constant [{len(addresses)} x ptr] [{', '.join(f'ptr {each}' for each in addresses)}]",
        *(_entry(name, parameters) for name, parameters in kernels),
    ]
    return Retargeted(
        "\n".join(lines),
        {name: int(shared.get(name, 0)) for name, _ in kernels},
        [int(table["count"]) * _size(table) for table in tables],
    )


def _instrumented(line: str, number: int, declarations: set[str]) -> str:
    if call := _INTRINSIC.search(line):
        result, name, is_bare = call[1], fibres.stand_in(call[2]), call[3]
        operands = 0 if is_bare else line.count(",") + 1
        declarations.add(f"declare {result} @{name}(i64{', i32' * operands})")
        return f"{line[: call.start()]}call {result} @{name}(i64 {number}{is_bare or ', '}{line[call.end() :]}"
    access = _ACCESSES[0].match(line) or _ACCESSES[1].match(line)
    # A variable is accessed whole, and has to be left alone to end up in a register.
    if not access or _LOCAL.fullmatch(access["address"]):
        return line
    size = _size(access)
    alignment = access.groupdict().get("alignment", size)
    check = f"  call void @{fibres.CHECK}(ptr {access['address']}, i64 {size}, i64 {alignment}, i64 {number})"
    # Other threads come between a load and its compare-and-swap, so that retries happen.
    give_way = [f"  call void @{fibres.GIVE_WAY}()"] if "= cmpxchg" in line else []
    return "\n".join([*give_way, check, line])


def _size(match: re.Match[str]) -> int:
    bits = _BITS.get(match["type"]) or int(match["type"][1:])
    return -(-bits * int(match["lanes"] or 1) // 8)


def _entry(name: str, parameters: str) -> str:
    """Calls a kernel with the 64-bit words of an array as its arguments."""
    loads = [
        f"  %a{n} = getelementptr i64, ptr %words, i64 {n}\n  %p{n} = load {parameter.split()[0]}, ptr %a{n}"
        for n, parameter in enumerate(parameters.split(", "))
    ]
    head, call = f"define internal void @{name}.entry(ptr %words) {{", f"  call void @{name}({parameters})"
    return "\n".join([head, *loads, call, "  ret void", "}"])
