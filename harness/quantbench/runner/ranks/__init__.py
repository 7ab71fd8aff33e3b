"""Tensor parallelism as real processes: a column-then-row MLP on torch.distributed."""
