"""The index algebra and the index maps of operations, which both planning and kernels build on."""
