"""`column`, `lengths`, `select`, `weighted` and `bucketed`: examining and choosing samples."""
