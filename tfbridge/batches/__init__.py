"""What users are handed: tensors, ragged rows and their collation, on their device."""
