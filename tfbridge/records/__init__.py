"""TFRecord files: their format, and the sources that read chosen records from them."""
