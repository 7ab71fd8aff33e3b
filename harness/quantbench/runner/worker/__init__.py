"""Kernels run in worker processes, so that nothing a kernel does can lose a run."""
