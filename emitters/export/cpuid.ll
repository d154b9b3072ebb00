; Runs the CPUID instruction for a leaf and a sub-leaf, and stores EAX, EBX and ECX in an array of three words.
;
; LLVM has no intrinsic for CPUID. Inline assembly will not do either: llvmlite has an assembler only for the
; architecture that it runs on, and an x86 artifact must export on any machine. So the instructions are given already
; encoded, as the function's prologue. They return before the body is reached.

target triple = "x86_64-unknown-linux-gnu"

define void @loader.cpuid(i32 %leaf, i32 %subleaf, ptr %words) nounwind prologue [23 x i8] [
  i8 u0x53,                               ; push rbx      CPUID overwrites RBX, which the caller expects to keep.
  i8 u0x49, i8 u0x89, i8 u0xD0,           ; mov r8, rdx   The array.
  i8 u0x89, i8 u0xF8,                     ; mov eax, edi  The leaf.
  i8 u0x89, i8 u0xF1,                     ; mov ecx, esi  The sub-leaf.
  i8 u0x0F, i8 u0xA2,                     ; cpuid
  i8 u0x41, i8 u0x89, i8 u0x00,           ; mov [r8], eax
  i8 u0x41, i8 u0x89, i8 u0x58, i8 u0x04, ; mov [r8 + 4], ebx
  i8 u0x41, i8 u0x89, i8 u0x48, i8 u0x08, ; mov [r8 + 8], ecx
  i8 u0x5B,                               ; pop rbx
  i8 u0xC3                                ; ret
] {
  unreachable
}
