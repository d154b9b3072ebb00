"""Keeps a small update of a large array small, where a framework has written it as an operation on the whole array.

In a loop, that is the difference between a constant time for each turn and a time in proportion to the array.
"""
