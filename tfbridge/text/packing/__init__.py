"""`packed()`: rows of tokens that span records, planned from token counts before anything is read.

A *document* is a record that is to be packed, and a *fragment* is the part of one that is in a row.
A longer document has *segments*, each of which can be decoded without the others.
A *passage* is what is decoded for a fragment: the segments that it overlaps, or its whole document.

    Counting a shard, once      counts, count_store, counting, segments
    Planning the rows           documents, split_rows, walking, whole_rows, best_fit
    Reading and decoding        fragments, source, prefetching, decoder, kernels, reference

Start with `parts.py`, which puts these together.
"""
