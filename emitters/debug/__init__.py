"""Tools for watching the compiler work. Nothing here changes an artifact, so the cache key does not cover it."""
