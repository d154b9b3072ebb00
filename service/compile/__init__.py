"""From a request to a cache entry: the parsers, the queue of jobs, and the workers that run the jobs."""
