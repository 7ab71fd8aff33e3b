"""`quantbench plan`: how many requests fit beside the weights. Imports no torch."""
