"""What a measurement leaves behind, and the files that keep it. Imports no torch."""
