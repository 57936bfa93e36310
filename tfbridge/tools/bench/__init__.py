"""`tfbridge bench`: timing the stages of loading, and trying its settings."""
