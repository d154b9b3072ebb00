"""The stores that hold the cache: SQLite for one machine, and Redis for several."""
