"""The kernel cache: compiled kernels and routines, which all the workers on one store share.

It has its own SQLite file or Redis keys and its own budget, so releases without it never see it. Losing a unit costs
only the time to compile it again, so a failure here never fails a job.
"""
