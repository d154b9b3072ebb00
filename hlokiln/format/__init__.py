"""What the compiler and the loaders must agree on: the artifact file, the calling convention, types and targets.

The cache key covers this folder's source, so any edit here gives every module a new key.
"""
