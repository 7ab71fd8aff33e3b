"""Whole-model quantization, and what it costs in size, latency and accuracy."""
