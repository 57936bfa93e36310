"""TFRecord files: finding, framing, compression, indexes and writing."""
