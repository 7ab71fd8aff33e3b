"""What can be proved about a Triton kernel without a GPU: that it compiles well, and that it is right."""
