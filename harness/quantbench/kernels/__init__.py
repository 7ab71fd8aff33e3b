"""The kernel contract, and the built-in kernels: one module or package for each back end."""
