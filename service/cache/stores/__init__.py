"""Where the cache lives: SQLite for one machine, Redis for several."""
