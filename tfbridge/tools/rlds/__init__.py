"""`write_episodes`, which writes robot episodes as an RLDS dataset that TFDS opens."""
