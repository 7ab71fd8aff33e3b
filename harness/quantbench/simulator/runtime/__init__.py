"""A stand-in for CUDA's runtime and driver, under torch's CUDA build. Tensors say `cuda:0`, and lie in host memory.

library.py loads core/core.cpp before torch. That calls bridge.py for each launch, and aten.py runs torch's operators.
"""
