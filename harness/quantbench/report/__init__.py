"""Presenting results: each module makes sheets, and `rendering` writes them out. Imports no torch."""
