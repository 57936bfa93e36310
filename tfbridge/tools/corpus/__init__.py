"""`tfbridge windows`: from documents and token files to shuffled windows of ids."""
