"""Reading back what `write_records` wrote."""

import warnings

from support import plain

import tfbridge
from tfbridge import TFRecordShards, decode_example, read_records, write_records


def convert(source, prefix="out/x", warns=None, **options):
    """The report, once its warnings are known to be the ones that hold these words."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        report = write_records(source, prefix, **{"overwrite": True, **options})
    assert [
        str(warning.message) for warning in caught if warning.category is UserWarning
    ] == report["warnings"]
    expected = [] if warns is None else [warns] if isinstance(warns, str) else warns
    assert len(report["warnings"]) == len(expected), report["warnings"]
    assert all(any(words in message for message in report["warnings"]) for words in expected), (
        report
    )
    assert (
        eval(report["spec"], {name: getattr(tfbridge, name) for name in SPECS})
        == report["features"]
    )
    return report


SPECS = "EncodedImage", "FixedLen", "RawArray", "SerializedTensor", "VarLen"


def stored(report):
    """Each record's features as lists. One with no kind set is an empty list."""
    examples = map(decode_example, read_records(report["files"]))
    return [{k: [] if v is None else plain(v) for k, v in example.items()} for example in examples]


def examples(report):
    return list(TFRecordShards(report["files"], report["features"], backend="python"))


def read_back(report):
    return plain(examples(report))
