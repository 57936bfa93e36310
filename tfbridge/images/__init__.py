"""Everything about images: codecs, resizing, and the `Images` and `ImageNet` recipes."""
