# The part of the simulator's runtime that the kernel IR cannot express: moving between stacks. It is for x86-64 under
# the System V calling convention.
#
# A fibre that is not running is known by its stack pointer alone. At that address lie the six registers that a call
# must preserve, and above them the address at which the fibre resumes.

    .text

# void switch_stacks(void **saved, void *next)
# Suspends the caller, storing its stack pointer in *saved, and resumes the fibre whose stack pointer is `next`.
switch_stacks:
    pushq %rbp
    pushq %rbx
    pushq %r12
    pushq %r13
    pushq %r14
    pushq %r15
    movq %rsp, (%rdi)
    movq %rsi, %rsp
    popq %r15
    popq %r14
    popq %r13
    popq %r12
    popq %rbx
    popq %rbp
    retq

# void *prepare_stack(void *top, void (*start)(void))
# Returns the stack pointer of a new fibre that will begin in `start`, which must never return. `top` is the end of the
# fibre's stack, aligned to 16 bytes.
prepare_stack:
    movq %rsi, -16(%rdi)    # Returning here leaves the stack 8 bytes off alignment, just as a call of `start` would.
    leaq -64(%rdi), %rax    # Leave room below for the six registers, whose first values do not matter.
    retq

    .bss

# The address of the running launch's `State`. Each simulated device links its own copy of the runtime.
    .balign 8
current_state:
    .zero 8

    .text
