"""The ONNX Runtime backend of isoeval."""
