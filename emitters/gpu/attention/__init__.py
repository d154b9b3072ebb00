"""The GPU's code for `attention` in f16 and bf16, which never stores its matrix of scores.

- `lowering.py` decides which operations are fused, and narrows their operands.
- `softmax.py` emits the steps from a product to a weight.
- `schedule.py` computes the two products on tensor cores.
- `serial.py` is the same operation on one thread.
"""
