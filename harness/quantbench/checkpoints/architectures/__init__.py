"""config.json -> shape classes, their counts per decode step, parameters and the KV layout. Imports no torch."""
