"""The kernel IR: its types and operations, the builder that makes them, and the printer of LLVM text."""
