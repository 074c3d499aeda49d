"""The backend for JAX's arrays and devices. The name isoeval_jax belongs to a separate distribution, which wins."""
