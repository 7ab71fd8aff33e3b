"""Triton's own interpreter, mended and kept within its tensors."""
