"""What a measurement leaves behind: records, saved runs, baselines and verdicts. Imports no torch.

A `Record` is one measurement, and a `Run` holds those of one command. gate/judge.py gives a record its `Verdict`.
"""
