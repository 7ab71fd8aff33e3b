"""The timer and the accuracy check, for any callable in tests that people already have."""
