"""ExecuTorch's XNNPACK delegate."""
