"""The commands, which cli.py gathers."""
