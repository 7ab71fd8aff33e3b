"""The one reader of a quantization config, for the suite, `plan` and `choose`. Imports no torch."""
