"""The backend for Keras 3 models, on JAX or PyTorch."""
