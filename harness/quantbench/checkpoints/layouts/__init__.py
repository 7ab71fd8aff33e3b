"""One module per way of storing tensors. Its `describe` reads a projection's headers, and says how to load it."""
