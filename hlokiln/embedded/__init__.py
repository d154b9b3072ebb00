"""hlokiln inside a user's own process: the compiler, the disk cache in front of it, and the report of what they did.

Nothing here knows any framework. An adapter hands `supplier.Supplier` a module and gets an artifact back.
"""
