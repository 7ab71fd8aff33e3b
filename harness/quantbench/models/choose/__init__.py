"""Which format to serve: accuracy, speed and capacity in one table, and a recommendation."""
