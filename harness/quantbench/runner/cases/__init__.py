"""From models, kernels and options to the list of cases. Allocates no tensor."""
