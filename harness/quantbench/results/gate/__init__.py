"""Baselines, and judging a run against them. Imports no torch."""
