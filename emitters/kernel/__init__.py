"""What the schedules of every target share.

ir/             the kernel IR, its builder, and the printer of LLVM text
loops.py        loop nests
lanes.py        lanes, masks, and indices as values
memory.py       loads and stores, chosen by their stride across the lanes
elemental.py    the elemental emitter, over the operations in elements/ and maths/
nested.py       nested computations, which steps.py turns into functions if they cannot be inlined
stage.py        the body of a stage's loops, with updates.py for the kernels that update in place
codegen.py      LLVM text to machine code
"""
