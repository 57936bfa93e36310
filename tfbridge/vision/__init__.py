"""Images: decoding with TensorFlow's pixels, and the ImageNet recipes."""
