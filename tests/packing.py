"""Documents and tokenizers to pack, and a plain account of what the rows must be."""

import functools
import json
import string
from pathlib import Path

import numpy as np
import tokenizers
from support import write

from tfbridge import TFRecordShards, Tokens

EOS, BOS, UNKNOWN = 0, 1, 2
_SYLLABLES = ["ta", "ko", "mi", "a", "ne", "so", "é", "世"]
_MERGES = ["t a", "k o", "m i", "ta ko", "▁ ta", "▁ a", "n e", "▁ ne"]
_MARKED_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
_METASPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}
_START_TOKEN = {
    "type": "TemplateProcessing",
    "single": [
        {"SpecialToken": {"id": "<s>", "type_id": 0}},
        {"Sequence": {"id": "A", "type_id": 0}},
    ],
    "pair": [{"Sequence": {"id": "A", "type_id": 0}}, {"Sequence": {"id": "B", "type_id": 0}}],
    "special_tokens": {"<s>": {"id": "<s>", "ids": [BOS], "tokens": ["<s>"]}},
}
# The ways in which real tokenizers treat a space, and each one's further merges.
TOKENIZER_KINDS = {
    "words": ({"pre_tokenizer": {"type": "WhitespaceSplit"}}, []),
    "metaspace": ({"pre_tokenizer": _METASPACE}, []),
    "llama": (
        {
            "normalizer": {
                "type": "Sequence",
                "normalizers": [{"type": "Prepend", "prepend": "▁"}, _MARKED_SPACES],
            },
            "post_processor": _START_TOKEN,
        },
        [],
    ),
    "phrases": ({"normalizer": _MARKED_SPACES}, ["ta ▁ta", "o ▁", "a ▁ne", "mi ▁a", "é ▁"]),
}


def save_bpe(path, kind="metaspace"):
    """Save a small byte-pair tokenizer, and return its path."""
    parts, more_merges = TOKENIZER_KINDS[kind]
    merges = _MERGES + more_merges
    tokens = ["</s>", "<s>", "<unk>", *string.ascii_lowercase, *"▁é世,.\n"]
    tokens += [merge.replace(" ", "") for merge in merges]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    model = {"type": "BPE", "vocab": vocabulary, "merges": merges, "unk_token": "<unk>"}
    Path(path).write_text(
        json.dumps({"version": "1.0", "added_tokens": [], "model": model, **parts})
    )
    return str(path)


def own_ids(tokenizer, texts):
    """What the library itself gives for each whole text, and then the end token."""
    loaded = tokenizers.Tokenizer.from_file(str(tokenizer))
    if hasattr(loaded, "compile"):
        loaded = loaded.compile()
    return [[*loaded.encode(text).ids, EOS] if text.strip() else [] for text in texts]


def prose(num_characters, seed=0, gaps=("", "", " ", " ", "  ", ", ", ".\n\n")):
    rng = np.random.default_rng(seed)
    syllables = rng.choice(_SYLLABLES, num_characters)
    return "".join(map(str.__add__, syllables, rng.choice(gaps, num_characters)))[:num_characters]


def numbered_documents(lengths):
    """Documents in which every token is another number, counting up from 1."""
    bounds = np.cumsum([1, *lengths]).tolist()
    return [list(range(start, stop)) for start, stop in zip(bounds, bounds[1:])]


def write_documents(directory, documents, num_shards=1, compression=None):
    """Write lists of ids, texts or whole records, and return the paths."""
    Path(directory).mkdir(exist_ok=True)
    keys = {list: "input_ids", str: "text", bytes: "text"}
    records = [d if isinstance(d, dict) else {keys[type(d)]: d} for d in documents]
    parts = np.array_split(np.arange(len(records)), num_shards)
    return [
        write(Path(directory, f"part-{n}"), [records[i] for i in part], compression)
        for n, part in enumerate(parts)
    ]


def packed(paths, length, split=True, recipe=None, **options):
    return TFRecordShards(paths, transform=Tokens(length, **recipe or {}), **options).packed(split)


def row_of(fragments, length):
    """The item that holds these lists of ids."""
    padding = length - sum(map(len, fragments))
    join = functools.partial(sum, start=[])
    return {
        "input_ids": join(fragments) + [0] * padding,
        "position_ids": join(list(range(len(ids))) for ids in fragments) + [0] * padding,
        "labels": join([-100, *ids[1:]] for ids in fragments) + [-100] * padding,
    }


def split_rows(documents, length):
    """The items of `packed(split=True)`."""
    rows, room = [], 0
    for document in documents:
        start = 0
        while start < len(document):
            if not room:
                rows.append([])
                room = length
            rows[-1].append(document[start : start + room])
            start += len(rows[-1][-1])
            room -= len(rows[-1][-1])
    return [row_of(fragments, length) for fragments in rows]


def tokens_in(items):
    """The ids in some rows or batches, without their padding of zeros."""
    return [token for item in items for token in item["input_ids"].reshape(-1).tolist() if token]


def documents_in(item, key="input_ids"):
    """One output of a row, divided where its positions restart. The ids must not be 0."""
    is_token = item["input_ids"].numpy() != 0
    starts = np.flatnonzero(item["position_ids"].numpy()[is_token] == 0)
    return [part.tolist() for part in np.split(item[key].numpy()[is_token], starts[1:])]


def in_any_order(items):
    return sorted(json.dumps(item, default=lambda tensor: tensor.tolist()) for item in items)
