"""Seeded property tests against the protobuf classes that TensorFlow ships."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from parsing import DTYPES, VALUES, comparable, encodings, examples, parsed, values_of
from tensorflow.core.example.example_pb2 import Example, SequenceExample

import tfbridge
from tfbridge.backends.selection import Backend

KINDS = {"int64": "int64_list", "float32": "float_list", "bytes": "bytes_list"}
any_steps = st.sampled_from(list(VALUES)).flatmap(
    lambda dtype: st.tuples(st.just(dtype), st.lists(values_of(dtype), max_size=4))
)


def fill(feature, dtype, values):
    feature.SetInParent()
    if values is not None:
        getattr(feature, KINDS[dtype]).SetInParent()
        getattr(feature, KINDS[dtype]).value.extend(values)


def message_of(example):
    message = Example()
    for key, values in example.items():
        fill(message.features.feature[key], DTYPES[key], values)
    return message


def typed(dtype, values):
    return values if values is None else np.array(values, object if dtype == "bytes" else dtype)


def expected_of(feature):
    dtype = next((dtype for dtype, kind in KINDS.items() if feature.HasField(kind)), None)
    if dtype is None:
        return None
    values = list(getattr(feature, KINDS[dtype]).value)
    return values if dtype == "bytes" else comparable(np.array(values, dtype))


payloads = encodings() | examples().map(lambda example: message_of(example).SerializeToString())


@given(payloads)
def test_decode_example(payload):
    stored = Example.FromString(payload).features.feature
    decoded = {key: comparable(value) for key, value in tfbridge.decode_example(payload).items()}
    assert decoded == {key: expected_of(stored[key]) for key in stored}


@pytest.mark.parametrize("name", ["python", "numba"])
@given(batch=st.lists(payloads, min_size=1, max_size=3), keys=st.sets(st.sampled_from([*DTYPES])))
def test_backends_parse_batches(name, batch, keys):
    stored = [Example.FromString(payload).features.feature for payload in batch]
    specs = {key: tfbridge.VarLen(DTYPES[key]) for key in sorted(keys)}
    expected = {key: [expected_of(features[key]) for features in stored] for key in keys}
    assert parsed(Backend(name).parser(), batch, specs) == expected


@given(examples())
def test_encode_example(example):
    data = tfbridge.encode_example({key: typed(DTYPES[key], example[key]) for key in example})
    assert Example.FromString(data).features == message_of(example).features


@given(examples(), st.dictionaries(st.text(max_size=4), any_steps, max_size=3))
def test_sequence_examples_both_ways(context, lists):
    message = SequenceExample(context=message_of(context).features)
    message.feature_lists.SetInParent()
    for key, (dtype, steps) in lists.items():
        stored = message.feature_lists.feature_list[key]
        for values in steps:
            fill(stored.feature.add(), dtype, values)

    ours = tfbridge.encode_sequence_example(
        {key: typed(DTYPES[key], values) for key, values in context.items()},
        {key: [typed(dtype, values) for values in steps] for key, (dtype, steps) in lists.items()},
    )
    assert SequenceExample.FromString(ours) == message

    decoded_context, decoded_lists = tfbridge.decode_sequence_example(message.SerializeToString())
    assert {key: comparable(value) for key, value in decoded_context.items()} == {
        key: expected_of(feature) for key, feature in message.context.feature.items()
    }
    assert {key: list(map(comparable, steps)) for key, steps in decoded_lists.items()} == {
        key: list(map(expected_of, stored.feature))
        for key, stored in message.feature_lists.feature_list.items()
    }
