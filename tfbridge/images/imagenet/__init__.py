"""The `ImageNet` recipe, whose pixels equal those of TensorFlow."""
