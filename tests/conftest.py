import os

# Test processes run side by side, and OpenMP's waiting threads would spin on each other's cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")
