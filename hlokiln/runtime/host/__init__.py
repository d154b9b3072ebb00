"""What this process offers to compiled code while it runs: calls into libraries, and a way to be interrupted."""
