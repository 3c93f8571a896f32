"""TOSA 0.80 and 1.0, from one set of lowerings."""
