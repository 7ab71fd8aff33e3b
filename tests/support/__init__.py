"""Fakes, samples and broken kernels that the tests share."""
