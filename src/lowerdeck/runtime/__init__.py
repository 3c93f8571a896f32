"""Runs files on the vendors' runtimes, in a process of their own."""
