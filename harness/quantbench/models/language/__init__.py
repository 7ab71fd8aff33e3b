"""Quantizing a language model, or any nn.Module, to torch INT8 or to ModelOpt's NVFP4."""
