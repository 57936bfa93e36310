"""The steps of RLDS episodes as a table: indexed, standardised, read and normalised."""
