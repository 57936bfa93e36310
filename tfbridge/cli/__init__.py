"""The command line: parsing arguments, calling a tool, and printing its report."""
