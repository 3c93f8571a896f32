"""Lowering the IR to each runtime's own operators."""
