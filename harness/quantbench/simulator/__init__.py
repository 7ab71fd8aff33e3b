"""A GPU where there is none: compiling for one, and running its code on the CPU."""
