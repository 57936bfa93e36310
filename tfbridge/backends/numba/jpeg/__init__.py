"""Finding a JPEG's parts, and cutting out what a crop needs."""
