"""Turns a CPU artifact into an object file and a C header, for programs without Python."""
