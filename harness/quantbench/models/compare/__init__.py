"""Arms: variants of a model, read from saved runs or from rows, and compared with a base arm."""
