"""The kernel contract, its registry, and a folder for each back end."""
