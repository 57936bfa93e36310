"""From parsed columns to fields: what each spec reads, and how a cache stores it."""
