"""Number formats. `schemes` and `splits` are plain data and import no torch."""
