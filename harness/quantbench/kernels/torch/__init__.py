"""The products that torch ships."""
