"""What differs between remote stores: how a read is pinned to a version, and who tries again."""
