"""`quantbench quantize torch` (int8.py) and `quantize nvfp4` (nvfp4.py), of a language model or any nn.Module.

Both, like `choose`, open a study, rank its layers by sensitivity, and spare the worst until a budget holds.
"""
