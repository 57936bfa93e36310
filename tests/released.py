"""The public interface as data, and objects that users may have pickled.

    python tests/released.py

adds to tests/fixtures/released whatever is not pinned there yet. It takes nothing away.
"""

import argparse
import inspect
import json
import pickle
import tempfile
from pathlib import Path

import torch
from support import ROOT, encoded, picture, write
from torch.nn import Identity

import tfbridge
from tfbridge import FeatureList, FixedLen, ImageNet, Images, TFRecordShards, Tokens, VarLen
from tfbridge.cli.arguments import build_parser

FIXTURES = ROOT / "tests" / "fixtures" / "released"
SPECIAL = "__len__", "__iter__", "__getitem__", "__getitems__", "__enter__", "__exit__"


def parameters(function):
    """Each one's name, kind and default. The default is None where there is none."""
    described = []
    for parameter in inspect.signature(function).parameters.values():
        default = None if parameter.default is parameter.empty else repr(parameter.default)
        described.append([parameter.name, parameter.kind.name, default])
    return described


def takes_every_call_of(old, new):
    positional = [parameter for parameter in old if parameter[1] == "POSITIONAL_OR_KEYWORD"]
    added = [parameter for parameter in new if parameter not in old]
    return (
        new[: len(positional)] == positional
        and all(parameter in new for parameter in old)
        and all(default is not None or kind.startswith("VAR") for _, kind, default in added)
    )


def signatures():
    """The parameters of every public function, class and method, and None for a property."""
    found = {}
    for name in tfbridge.__all__:
        thing = getattr(tfbridge, name)
        if inspect.isclass(thing) and issubclass(thing, Exception):
            found[name] = None
            continue
        found[name] = parameters(thing)
        for owner in reversed(thing.__mro__) if inspect.isclass(thing) else ():
            for member, value in vars(owner).items() if "tfbridge" in owner.__module__ else ():
                if not member.startswith("_") or member in SPECIAL:
                    is_method = inspect.isfunction(value)
                    found[f"{name}.{member}"] = parameters(value) if is_method else None
    return found


def flags():
    """What each spelling of each command's flags, and each positional argument, takes."""
    (commands,) = (a for a in build_parser()._actions if isinstance(a, argparse._SubParsersAction))
    found = {}
    for command, parser in commands.choices.items():
        positions = [action for action in parser._actions if not action.option_strings]
        for action in parser._actions:
            for spelling in action.option_strings or [positions.index(action)]:
                found[f"{command} {spelling}"] = {
                    "action": type(action).__name__,
                    "nargs": action.nargs,
                    "type": getattr(action.type, "__name__", None),
                    "default": parser.get_default(action.dest),
                    "choices": action.choices and list(action.choices),
                }
    return found


def records(directory):
    image = encoded(picture(40, 50), "PNG")
    return write(
        Path(directory, "records"),
        [
            {"ids": ids, "words": words, "image/encoded": image, "image/class/label": 3}
            for ids, words in [([1, 2, 3], [b"a"]), ([4], [b"", b"bc"])]
        ],
    )


def objects(path):
    """What is pickled, by the name of its fixture. No transform is another library's to change."""
    features = {"ids": VarLen("int64"), "words": VarLen("bytes")}
    return {
        "batch": next(iter(TFRecordShards(path, features, batch_size=2))),
        "examples": list(TFRecordShards(path, features)),
        "open-examples": list(TFRecordShards(path)),
        "specs": [
            FixedLen((2,), "float32", [1, 2]),
            VarLen("bytes"),
            FeatureList("int64", (3,), allow_missing=True),
        ],
        "encoded-specs": [
            tfbridge.RawArray((-1, 3), "int16"),
            tfbridge.SerializedTensor((), "bfloat16"),
            FeatureList(tfbridge.EncodedImage(0, "uint16", "pillow"), allow_missing=True),
        ],
        "imagenet": [
            ImageNet(size=8),
            ImageNet("darknet", train=True, size=8, channels_last=True, one_hot=True),
            ImageNet(size=8, label_offset=0, num_classes=5, on_device="normalize"),
        ],
        "images": [
            Images(Identity(), keep=["image/class/label"], label_offset=3, dtype="float16"),
            Images(
                [Identity(), Identity()],
                label_key=None,
                keep={"ids": VarLen("int64")},
                channels_last=True,
            ),
        ],
        "targets": Images(
            Identity(),
            targets={
                "boxes": tfbridge.Boxes("corners", format="xywh", normalized=False),
                "masks": tfbridge.Masks("image/object/mask", instances=True),
                "labels": "image/object/class/label",
                "id": FixedLen((), "int64"),
            },
        ),
        "clips": tfbridge.Clips(Identity(), train=True, frames=3, stride=2, label_key="id"),
        "normalizer": tfbridge.Normalizer(
            "quantiles", {"q01": [0, 1], "q99": [2, 5]}, mask=[True, False], clip=False
        ),
        "tokens": [Tokens(4, key="ids", pad_id=9)],
    }


def pin():
    for name, found in ("signatures", signatures()), ("flags", flags()):
        path = FIXTURES / f"{name}.json"
        for key, old in json.loads(path.read_text()).items():
            is_signature = isinstance(old, list) and found.get(key) is not None
            if not (is_signature and takes_every_call_of(old, found[key])):
                found[key] = old
        lines = (f"{json.dumps(key)}: {json.dumps(found[key])}" for key in sorted(found))
        path.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    with tempfile.TemporaryDirectory() as scratch:
        made = objects(records(scratch))
    for name, value in made.items():
        if not (path := FIXTURES / f"{name}.pickle").exists():
            path.write_bytes(pickle.dumps(value, 4))
    if not (path := FIXTURES / "public-names.pickle").exists():  # Older ones name private modules.
        path.write_bytes(pickle.dumps(made, 4))
    if not (path := FIXTURES / "batch.pt").exists():
        torch.save(made["batch"], path)


if __name__ == "__main__":
    pin()
