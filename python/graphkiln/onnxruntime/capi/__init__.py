"""The modules from which libraries import ONNX Runtime's classes and exceptions."""
