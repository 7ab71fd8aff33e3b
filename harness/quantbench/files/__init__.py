"""Reading and writing files so that nothing is lost, and nothing grows for ever. Imports no torch."""
