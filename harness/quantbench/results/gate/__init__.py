"""Baselines, and judging a run against them. Imports no torch.

A case is judged in judge.py, by `Judge.judge`. It finds the case in baseline.py, learns its noise (noise.py) from
earlier runs (history.py), and takes the user's own limits from limits.py. A suspect is measured again in retries.py.
A case that was counted on the simulated GPU, and not timed, is judged in work_judge.py.
pytest's plugin calls it for a live run, comparison.py for `quantbench compare`, and timeline.py for a report.
"""
