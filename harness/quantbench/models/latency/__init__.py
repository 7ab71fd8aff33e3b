"""`quantbench latency`: loading a running server. Imports no torch."""
