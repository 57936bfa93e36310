"""The `tfbridge windows` command and `write_windows`, which cut a corpus into token windows."""
