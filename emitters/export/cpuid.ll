; Runs the CPUID instruction for sub-leaf 0 of a leaf, and returns ECX in the upper half and EBX in the lower.
;
; LLVM has no intrinsic for CPUID. Inline assembly will not do either: llvmlite has an assembler only for the
; architecture that it runs on, and an x86 artifact must export on any machine. So the instructions are given already
; encoded, as the function's prologue. They return before the body is reached.

target triple = "x86_64-unknown-linux-gnu"

define i64 @loader.cpuid(i32 %leaf) nounwind prologue [18 x i8] [
  i8 u0x53,                               ; push rbx      CPUID overwrites RBX, which the caller expects to keep.
  i8 u0x89, i8 u0xF8,                     ; mov eax, edi  The leaf.
  i8 u0x31, i8 u0xC9,                     ; xor ecx, ecx  The sub-leaf.
  i8 u0x0F, i8 u0xA2,                     ; cpuid
  i8 u0x89, i8 u0xD8,                     ; mov eax, ebx
  i8 u0x48, i8 u0xC1, i8 u0xE1, i8 u0x20, ; shl rcx, 32
  i8 u0x48, i8 u0x09, i8 u0xC8,           ; or rax, rcx
  i8 u0x5B,                               ; pop rbx
  i8 u0xC3                                ; ret
] {
  unreachable
}
