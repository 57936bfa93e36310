"""Encoding and decoding `tf.train.Example`, and the specs that describe its features."""
