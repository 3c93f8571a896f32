"""ExecuTorch programs: CPU kernel calls, memory planning, and writing the file."""
