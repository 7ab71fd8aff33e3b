"""`quantbench quantize onnx` (pipeline.py) and `quantbench check` (check.py), on ONNX Runtime."""
