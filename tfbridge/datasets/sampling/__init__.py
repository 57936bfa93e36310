"""Views of a dataset: its columns, and the samples and orders that users choose by them."""
