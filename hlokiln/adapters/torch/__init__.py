"""hlokiln under PyTorch. `emitters/aten/` lowers the operators, and this folder does the rest.

`backend.py` is the `torch.compile` backend. It cuts each graph into regions (`partition.py`), and each region
(`region.py`) is compiled for the shapes that it meets (`loader.py`) and run on PyTorch's tensors and threads
(`specialization.py`). `adapter.py` is `hlokiln.jit`.
"""
