"""`quantbench ab`: two versions of the same kernels, timed in turns. rounds.py leads it."""
