"""A format in service: the capacity plan, and the latency client. Imports no torch."""
