"""The job queue of a fleet on one Redis. It is imported only with `--redis-url`, because pydocket is slow to load."""
