"""One TFRecord file: its frames and CRCs, its index, and reading, salvaging and writing it."""
