"""`Frames`, which samples single steps of RLDS episodes.

Each shard is scanned once into a frame index (`index/`). The indexes become a table with a row for
each step, perhaps by way of the user's episode function. `batches/` reads and decodes from that.
"""
