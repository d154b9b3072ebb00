"""The CPU back end: a schedule for each kind of kernel, the thread pool, and the entry function that runs a plan.

Start at `backend.py`. It calls `driver.py`, which emits the entry function and asks `schedules.py` for each kernel.
"""
