"""The compile queue of many nodes on one Redis. Only `--redis-url` imports it, since pydocket is slow to load."""
