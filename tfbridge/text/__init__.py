"""The `Tokens` recipe, which makes batches for language models."""
