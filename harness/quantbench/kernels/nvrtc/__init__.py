"""CUDA C++: compiling it with NVRTC, which needs no toolkit and no GPU, and launching it."""
