"""Wire formats. Nothing here imports torch, so reading a file starts at once."""
