"""The cache: its entries, pins and eviction, and the stores that hold them."""
