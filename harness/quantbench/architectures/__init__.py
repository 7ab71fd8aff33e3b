"""config.json -> shape classes and their counts per decode step. Imports no torch."""
