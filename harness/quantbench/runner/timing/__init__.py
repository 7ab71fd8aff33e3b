"""Timers, and the ceilings that times are set against."""
