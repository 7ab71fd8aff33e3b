"""Quantizing ONNX files with ONNX Runtime, and checking them against test vectors."""
