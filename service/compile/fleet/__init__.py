"""The job queue of a fleet on one Redis. It is imported only with `--redis-url`, because redis-py is slow to load."""
