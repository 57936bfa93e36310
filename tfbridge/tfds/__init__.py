"""Reading datasets that TensorFlow Datasets (TFDS) prepared, from their files alone."""
