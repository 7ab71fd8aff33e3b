"""`quantbench latency`: how fast a running server streams under load. Imports no torch."""
