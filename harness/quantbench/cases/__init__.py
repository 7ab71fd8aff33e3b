"""From models and options to the list of cases, and from a case to its layer."""
