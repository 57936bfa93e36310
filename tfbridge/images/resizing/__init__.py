"""TensorFlow's antialiased resizing, for the cameras of `Frames`."""
