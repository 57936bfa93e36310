"""The backend that runs TensorFlow's own ops, as a cross-check."""
