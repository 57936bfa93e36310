"""Quotes in CSV and TSV: a file gives its own cells, or an error whose advice does."""

import csv
import io
import re
import sys
from pathlib import Path

import pytest
from converted import convert, stored
from hypothesis import given, settings
from hypothesis import strategies as st
from support import contents, encoded, picture, saved_as_people_do

from tfbridge import TFBridgeError, rebalance, write_images
from tfbridge.tools.inputs import decoding

pytestmark = pytest.mark.usefixtures("cli")

# What Spark 4 writes for these texts with its default options.
SPARK = {
    'she said "go" twice': r'"she said \"go\" twice"',
    "C:\\temp\\": "C:\\temp\\",
    r"\\server\share": r"\\server\share",
    "a,b\\": r'"a,b\\"',
    '5"': r'"5\""',
    "two\nlines": '"two\nlines"',
}


@pytest.fixture(params=[32, 1 << 20], ids=["small chunks", "one chunk"])
def chunks(request, monkeypatch):
    monkeypatch.setattr(decoding, "_CHUNK_BYTES", request.param)


def save(fields, delimiter="\t", name="a.tsv"):
    rows = [f"{field}{delimiter}{number}\n" for number, field in enumerate(fields)]
    Path(name).write_text(f"text{delimiter}label\n" + "".join(rows))
    return name


def texts(source, **options):
    rows = stored(convert(source, **options))
    assert [row["label"] for row in rows] == [[number] for number in range(len(rows))]
    return [row["text"][0].decode() for row in rows]


@pytest.mark.parametrize("delimiter", "\t|")
@pytest.mark.parametrize(
    "odd",
    [['"No," she said'], ['"Well then'], ['"We left', "It rained.", '"So we came'], ['5" nail']],
    ids=" ".join,
)
def test_a_tsv_that_is_valid_only_without_quoting_is_read_so(chunks, delimiter, odd):
    sentences = [*["Dawn came."] * 9, '"Hello"' if odd[0][0] == '"' else "Hello", *odd, "The end."]
    text = Path(save(sentences, delimiter)).read_text()
    for way, data in {"clean": text.encode(), **saved_as_people_do(text)}.items():
        Path("a.tsv").write_bytes(data)
        assert texts("a.tsv") == sentences, way


@pytest.mark.parametrize(
    "odd",
    [
        ['"We left early.', "It rained.", 'So we came home."'],
        ['"Hello"'],
        ['"Yes, sir"', "No, sir"],
        ['"a ""b"""', 'a 5" nail'],
    ],
    ids=" ".join,
)
def test_a_tsv_that_is_valid_both_ways_needs_the_flag(chunks, cli, odd):
    sentences = [*["Dawn came."] * 9, *odd]
    assert "--quoting" in cli("convert", save(sentences), "out/x", code=1)
    assert contents(Path("out")) == {}
    assert texts("a.tsv", quoting="none") == sentences
    cli("convert", "a.tsv", "out/x", "--quoting", "double", "--overwrite")
    assert stored({"files": "out"})[9]["text"][0][:1] != b'"'


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        (['"She said ""go"""', "plain"], ['She said "go"', "plain"]),
        (['"two\nlines"', '"a\tb"'], ["two\nlines", "a\tb"]),
        (['"Yes, sir"', "plain"], ["Yes, sir", "plain"]),
    ],
)
def test_a_spreadsheets_tsv_needs_no_flag(chunks, fields, expected):
    assert texts(save(fields)) == expected
    assert texts(save(fields * 60)) == expected * 60


def test_a_corpus_of_dialogue_keeps_every_row():
    sentences = [f"Sentence {number}." for number in range(10_000)]
    sentences[::100] = ['"We left early.'] * 100
    assert texts(save(sentences)) == sentences
    sentences[50::100] = ['So we came home."'] * 100
    with pytest.raises(TFBridgeError, match=r"5,001 row.* and 10,001 if not"):
        convert(save(sentences))


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC])
@pytest.mark.parametrize("delimiter", ",;\t")
def test_windows_paths_keep_their_backslashes(chunks, delimiter, quoting):
    paths = ["C:\\new\\", "\\\\host\\a, b\\", "D:\\", 'say "C:\\"', r'{"a": "x\"y"}']
    with open("a.csv", "w", newline="") as file:
        writer = csv.writer(file, delimiter=delimiter, quoting=quoting)
        writer.writerows([("text", "label"), *zip(paths, range(9))])
    assert texts("a.csv") == paths


@pytest.mark.parametrize("delimiter", ",\t")
def test_sparks_escapes_are_named_and_then_read(chunks, delimiter):
    for count in 1, len(SPARK):
        name = save(list(SPARK.values())[:count], delimiter, "a.csv")
        with pytest.raises(TFBridgeError, match="pass --quoting spark"):
            convert(name)
        assert texts(name, quoting="spark") == list(SPARK)[:count]


def test_escapes_outside_quotes_are_named_and_then_read(chunks):
    name = save([r"say \"go\"", r"a\\b", r"C:\temp", r"a\,b"], ",", "a.csv")
    with pytest.raises(TFBridgeError, match="pass --quoting backslash"):
        convert(name)
    assert texts(name, quoting="backslash") == ['say "go"', r"a\b", r"C:\temp", "a,b"]


@pytest.mark.parametrize("odd", ['"No" she said', '"Well then'])
def test_malformed_quoting_in_csv_is_never_absorbed(chunks, cli, odd):
    sentences = [*["Dawn came."] * 9, odd, "It rained.", '"Go" he said']
    name = save(sentences, ",", "a.csv")
    resharding = (
        "rebalance",
        "--filetype",
        "csv",
        "--header",
        "--output-path",
        "o/x",
        "--input-path",
    )
    for message in cli("convert", name, "o/x", code=1), cli(*resharding, name, code=1):
        assert re.search(f"a.csv: line 11: the row that starts '{odd}.*--quoting", message)
    assert texts(name, quoting="none") == sentences
    assert "Wrote 12 records" in cli(*resharding, name, "--quoting", "none")


def test_rebalance_keeps_the_rows_of_an_unquoted_tsv(chunks):
    options = {"filetype": "csv", "header": True, "overwrite": True}
    for sentences in ['"We left', "It rained.", '"So'], ['"Hello"', "It rained."]:
        report = rebalance(save(sentences), "out/x", 1, **options)
        assert report["records"] == len(sentences)
        assert Path(report["files"][0]).read_text() == Path("a.tsv").read_text()
    with pytest.raises(TFBridgeError, match=r"2 row.* and 4 if not.*--quoting"):
        rebalance(save(['"We left', "It rained.", 'home."']), "out/x", 1, **options)


def test_files_that_are_quoted_differently_are_not_joined():
    names = save(['"Yes, sir"'], name="a.tsv"), save(['"Well then'], name="b.tsv")
    with pytest.raises(TFBridgeError, match=r"a.tsv seems to have quoted.*b.tsv.*--quoting none"):
        convert(list(names))
    assert stored(convert(list(names), quoting="none"))[0]["text"] == [b'"Yes, sir"']


def test_boxes_are_read_strictly_too():
    Path("in/a").mkdir(parents=True)
    Path('in/a/"x" 1.jpg').write_bytes(encoded(picture(8, 8)))
    Path("boxes.csv").write_text('"x" 1.jpg,0,0,0.5,1\n')
    with pytest.raises(TFBridgeError, match=r"boxes.csv: line 1: .*--quoting"):
        write_images("in", "out/x", boxes="boxes.csv")
    (row,) = stored(write_images("in", "out/x", boxes="boxes.csv", quoting="none"))
    assert row["image/object/bbox/xmax"] == [0.5]


WRITERS = {
    "minimal": ("double", {}),
    "all": ("double", {"quoting": csv.QUOTE_ALL}),
    "nonnumeric": ("double", {"quoting": csv.QUOTE_NONNUMERIC}),
    "none": ("none", {"quoting": csv.QUOTE_NONE, "quotechar": None}),
    "escaped": ("backslash", {"doublequote": False, "escapechar": "\\"}),
    "all escaped": ("spark", {"doublequote": False, "escapechar": "\\", "quoting": csv.QUOTE_ALL}),
}
CELLS = st.lists(st.sampled_from([*'"""a,;\t\n\\ é', '""', "word"]), max_size=5).map("".join)


def written(table, dialect, delimiter, writer):
    text = io.StringIO()
    options = {"delimiter": delimiter, "quoting": csv.QUOTE_MINIMAL, **WRITERS[writer][1]}
    csv.writer(text, dialect, **options).writerows(table)
    return text.getvalue()


def is_ambiguous(table, text, dialect, delimiter, writer):
    """Whether the file is also what standard quoting gives for another table."""
    if WRITERS[writer][0] == "double":
        return False
    if WRITERS[writer][0] != "none":  # Only an escaped quote shows that backslashes escape.
        return not any('"' in cell for row in table for cell in row)
    other = list(csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, strict=True))
    if delimiter != "\t":
        return True
    as_excel = [[cell.replace(",", ",\t\t") for cell in row] for row in other]
    return text in (
        written(other, dialect, delimiter, "minimal"),
        written(as_excel, dialect, delimiter, "minimal").replace(",\t\t", ","),
    )


@pytest.mark.parametrize("writer", WRITERS)
@given(
    st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=4),
    st.sampled_from([("excel", ","), ("excel", ";"), ("unix", ","), ("excel-tab", "\t")]),
)
@settings(max_examples=80)
def test_a_random_table_gives_its_cells_or_is_refused(writer, pairs, dialect):
    if writer == "none":
        pairs = [[re.sub(f"[{dialect[1]}\n]", "", cell) for cell in pair] for pair in pairs]
    elif WRITERS[writer][0] != "double" and sys.version_info < (3, 10):
        # That writer does not escape a backslash, so not even its own reader gets the cells back.
        pairs = [[cell.replace("\\", "") for cell in pair] for pair in pairs]
    table = [["text", "name", "id"], *([*pair, "x"] for pair in pairs)]
    text = written(table, *dialect, writer)
    Path("a.csv").write_bytes(text.encode())

    def cells(**options):
        rows = stored(convert("a.csv", types=dict.fromkeys(table[0], "text"), **options))
        return [[row.get(key, [b""])[0].decode() for key in table[0]] for row in rows]

    assert cells(quoting=WRITERS[writer][0]) == table[1:]
    try:
        found = cells()
    except TFBridgeError as error:
        assert re.search("--quoting|--delimiter", str(error))
        assert WRITERS[writer][0] != "double" or dialect[1] == "\t" or '\\"' in text
        return
    assert found == table[1:] or is_ambiguous(table, text, *dialect, writer)
