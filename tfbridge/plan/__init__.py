"""Who reads which record when, as pure functions of integers."""
