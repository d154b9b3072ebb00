import os

from hypothesis import settings

# Every compile in the tests, and in the processes that they start, runs a verifier after each pass.
os.environ.setdefault("HLOKILN_VERIFY", "1")

# The same examples on every run, and no deadline: a busy machine is not a failure.
settings.register_profile("repeatable", derandomize=True, database=None, deadline=None)
settings.load_profile("repeatable")
