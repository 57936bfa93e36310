"""The frame index: what it holds of each feature, and how it is built and stored."""
