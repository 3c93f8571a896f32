"""Rewrites that keep the graph's meaning and suit every target."""
