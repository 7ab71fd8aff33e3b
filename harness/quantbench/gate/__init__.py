"""Saved runs, baselines and verdicts. Imports no torch."""
