"""Order, source, decoder and batch step; their wrappers; and one pass over them."""
