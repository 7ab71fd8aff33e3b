"""Devices, accuracy checks, timers and the bandwidth ceiling."""
