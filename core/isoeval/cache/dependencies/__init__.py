"""What a function or module depends on: its code, settings and tensors."""
