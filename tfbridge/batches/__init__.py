"""What users are handed: tensors, ragged rows and their collation, on their device."""

# Whichever of these types is imported or unpickled first, PyTorch must know how to collate it.
from tfbridge.batches import collation  # noqa: F401
