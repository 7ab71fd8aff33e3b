"""Other people's GPU kernels, which run where their package is installed."""
