"""Arm Ethos-U NPUs, through TOSA and Vela."""
