"""Whole models and servers: quantizing them, and pricing them in accuracy, capacity and latency."""
