"""Local and remote files behind one interface: finding, reading and writing them."""
