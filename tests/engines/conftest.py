import os

os.environ["KERAS_BACKEND"] = "jax"
collect_ignore = ["convert_with_tensorflow.py"]
