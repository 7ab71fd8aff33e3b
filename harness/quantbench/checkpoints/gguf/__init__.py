"""GGUF files, read as if they were checkpoints that transformers wrote."""
