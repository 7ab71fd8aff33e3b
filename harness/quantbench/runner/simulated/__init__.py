"""Cases on the simulated GPU: the suite's own steps, and also compiling and the small ragged cases."""
