"""Tables from saved records. Imports no torch."""
