"""Counting the tokens of stored text ahead of time, for `packed()`."""

from __future__ import annotations

from tfbridge.backends.selection import Backend, backend_for
from tfbridge.pipeline.recipe import RecipeContext, build_decoding
from tfbridge.records.format.shard import Shard
from tfbridge.records.sources.catalog import Catalog
from tfbridge.storage.discovery import Path
from tfbridge.text.decoder import TokensDecoder
from tfbridge.text.packing.count_store import CountStore
from tfbridge.text.packing.counts import TokenCounts
from tfbridge.text.recipe import Tokens


def count_tokens(
    catalog: Catalog, key: str, tokenizer: Path, eos_token: str | None, bos_token: str | None
) -> int:
    """Store the counts that a `Tokens` of these arguments needs, and return their total."""
    recipe = Tokens(
        None, key=key, labels_key=key, tokenizer=tokenizer, eos_token=eos_token, bos_token=bos_token
    )
    backend = Backend(backend_for(catalog.num_bytes))
    decoder = build_decoding(recipe, RecipeContext(lambda: catalog, backend)).decoder
    assert isinstance(decoder, TokensDecoder)
    store = CountStore(catalog, decoder, backend)
    store.count()
    totals: dict[Shard, int] = {}

    def load(shard: Shard) -> TokenCounts:
        stored = store.load(shard)
        totals[shard] = int(stored.counts.clip(min=0).sum())
        return stored

    store.save(catalog.shards, load)  # Unlike `count`, it raises if it cannot store them.
    return sum(totals[shard] for shard in catalog.shards)
