"""ONNX Runtime's quantized products."""
