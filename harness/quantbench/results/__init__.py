"""What a measurement leaves behind: records, saved runs, baselines and verdicts. Imports no torch."""
