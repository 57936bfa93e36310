"""`Tokens` trains on what the record says."""

import pickle

import pytest
from support import plain, write

from tfbridge import FeatureError, Mix, TFRecordShards, Tokens

IDS = [5, 6, 7, 8]
NO = -100


@pytest.fixture
def read(tmp_path):
    def batch(*records, length=5, **options):
        path = write(tmp_path / "f", [{"input_ids": IDS, **record} for record in records])
        dataset = TFRecordShards(path, transform=Tokens(length, **options), batch_size=len(records))
        return plain(next(iter(dataset)))

    return batch


@pytest.mark.parametrize(
    "stored",
    [
        {"labels": [NO, NO, 7, 8]},
        {"loss_mask": [0, 0, 1, 1]},
        {"loss_mask": [0.0, 0.0, 1.0, 1.0]},
        {"completion_mask": [False, False, True, True]},
        {"assistant_masks": [0, 0, 1, 1], "attention_mask": [1] * 4},
        {"labels": [NO, NO, 7, 8], "loss_mask": [0, 0, 1, 1], "completion_mask": [0, 0, 1, 1]},
    ],
)
def test_the_prompt_stays_out_of_the_loss(read, stored):
    batch = read(stored, {})
    assert batch["labels"] == [[NO, NO, 7, 8, NO], [*IDS, NO]]
    assert batch["attention_mask"] == [[1, 1, 1, 1, 0]] * 2
    assert read(stored, labels_key="input_ids")["labels"] == [[*IDS, NO]]
    assert read(stored, length=3, truncate=True)["labels"] == [[NO, NO, 7]]
    assert read(stored, length=None)["labels"] == [[NO, NO, 7, 8]]


def test_labels_beyond_the_sampled_records_are_used(read):
    assert read(*[{}] * 300, {"labels": [NO, NO, 7, 8]})["labels"][-1] == [NO, NO, 7, 8, NO]


@pytest.mark.parametrize("key", ["attention_mask", "input_mask"])
@pytest.mark.parametrize("options", [{}, {"labels_key": "labels"}, {"labels_key": "input_ids"}])
def test_stored_padding_is_hidden_and_not_learned(read, key, options):
    batch = read({key: [0, 1, 1, 0], "labels": IDS}, **options)
    assert (batch["attention_mask"], batch["labels"]) == ([[0, 1, 1, 0, 0]], [[NO, 6, 7, NO, NO]])


@pytest.mark.parametrize("key", ["assistant_masks", "answer_mask"])
def test_a_mask_that_is_named_as_the_labels_is_a_mask(read, key):
    assert read({key: [0, 0, 0, 1]}, labels_key=key)["labels"] == [[NO, NO, NO, 8, NO]]


def test_sources_that_disagree_need_a_choice_that_then_works(read):
    stored = {"labels": [NO, 6, 7, 8], "completion_mask": [0, 0, 0, 1]}
    with pytest.raises(FeatureError, match=r'record 1 .*"labels" or labels_key="completion_mask"'):
        read({}, stored)
    assert read(stored, labels_key="labels")["labels"] == [[NO, 6, 7, 8, NO]]
    assert read(stored, labels_key="completion_mask")["labels"] == [[NO, NO, NO, 8, NO]]


def test_labels_that_are_already_shifted_need_a_choice(read):
    stored = {"input_ids": [1, 2, 3, 4, 5], "labels": [2, 3, 4, 5, 6]}
    with pytest.raises(FeatureError, match="next id"):
        read(stored)
    assert read(stored, labels_key="labels")["labels"] == [stored["labels"]]
    assert read({**stored, "labels": [0, 3, 1, 1, 0]})["labels"] == [[0, 3, 1, 1, 0]]


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        ({"labels": [1]}, "a label for each of 4 tokens, found 1.* labels_key"),
        ({"labels": "positive"}, 'found bytes.*labels_key="input_ids"'),
        ({"loss_mask": [0.5, 1, 1, 1]}, "whole numbers"),
        ({"loss_mask": [0, 2, 1, 1]}, "a mask of 0 and 1"),
        ({"loss_mask": [0, 1, 1, 1], "assistant_masks": [0, 0, 1, 1]}, "disagree"),
    ],
)
def test_what_cannot_be_obeyed_is_an_error(read, stored, message):
    with pytest.raises(FeatureError, match=message):
        read(stored)
    assert read(stored, labels_key="input_ids")["labels"] == [[*IDS, NO]]


def test_two_attention_masks_must_agree(read):
    with pytest.raises(FeatureError, match="hide different tokens"):
        read({"attention_mask": [1, 1, 1, 0], "input_mask": [0, 0, 0, 1]})


def test_positions_that_restart_give_the_packed_form(read):
    assert read({"position_ids": [0, 1, 0, 1]}, {}) == {
        "input_ids": [[*IDS, 0]] * 2,
        "position_ids": [[0, 1, 0, 1, 0], [0, 1, 2, 3, 0]],
        "labels": [[NO, 6, NO, 8, NO], [NO, 6, 7, 8, NO]],
    }


def test_positions_of_one_document_keep_the_mask(read):
    batch = read({"position_ids": [2, 3, 4, 0], "attention_mask": [1, 1, 1, 0]})
    assert (batch["position_ids"], batch["labels"]) == ([[2, 3, 4, 0, 0]], [[5, 6, 7, NO, NO]])
    assert batch["attention_mask"] == [[1, 1, 1, 0, 0]]


def test_the_packed_form_leaves_stored_padding_out(read):
    batch = read({"attention_mask": [0, 1, 1, 1]}, eos_id=6)
    assert (batch["input_ids"], batch["position_ids"]) == ([[6, 7, 8, 0, 0]], [[0, 0, 1, 0, 0]])


def test_positions_and_an_eos_id_must_agree(read):
    stored = {"position_ids": [0, 1, 0, 1]}
    assert read(stored, eos_id=6) == read(stored)
    with pytest.raises(FeatureError, match="Drop eos_id"):
        read(stored, eos_id=7)


@pytest.mark.parametrize("first", [{}, {"position_ids": [0, 1, 2, 3]}])
def test_documents_that_the_sample_did_not_show_are_not_joined(read, first):
    with pytest.raises(FeatureError, match=r"record 300 .*unlike those of the first"):
        read(*[first] * 300, {"position_ids": [0, 1, 0, 1]})


def test_one_recipe_serves_datasets_of_either_form_which_cannot_be_mixed(tmp_path):
    recipe = Tokens(4)
    before = pickle.dumps(recipe)
    datasets = [
        TFRecordShards(write(tmp_path / name, [{"input_ids": IDS, **more}]), transform=recipe)
        for name, more in (("packed", {"position_ids": [0, 1, 0, 1]}), ("plain", {}))
    ]
    assert ["attention_mask" in next(iter(dataset)) for dataset in datasets] == [False, True]
    assert pickle.dumps(recipe) == before
    with pytest.raises(ValueError, match="cannot share a batch"):
        Mix(datasets, [1, 1], batch_size=2)
    datasets[1] = TFRecordShards(tmp_path / "plain", transform=Tokens(4, eos_id=1))
    assert next(iter(Mix(datasets, [1, 1], batch_size=2)))["position_ids"].shape == (2, 4)
