import csv
import io
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import contents, saved_as_people_do

from tfbridge import rebalance
from tfbridge.tools.inputs import csv_dialect, csv_layout, csv_rows, decoding
from tfbridge.tools.inputs.csv_layout import open_table
from tfbridge.tools.inputs.csv_rows import CsvOptions, CsvTable

HEADER, ROWS = (
    "city,note,size\n",
    ['Köln,"two\nlines, ""quoted""",1\n', 'Oslo,5" nail,2\n', "Rome,,3\n"],
)
TABLE = HEADER + "".join(ROWS)


@pytest.fixture
def reshard(cli):
    def run(files, *flags, code=0):
        for name, data in files.items():
            Path(name).write_bytes(data.encode() if isinstance(data, str) else data)
        flags = "--filetype", "csv", "--num_output_files", 3, "--overwrite", *flags
        printed = cli(
            "rebalance", "--input_path", *files, "--output_path", "o/x", *flags, code=code
        )
        return printed if code else [data.decode() for data in contents(Path("o")).values()]

    return run


def test_names_and_the_header_in_every_shard(reshard):
    assert reshard({"a": HEADER + ROWS[0]}, "--header") == [HEADER + ROWS[0], HEADER, HEADER]
    assert list(contents(Path("o"))) == [f"x-0000{n}-of-00003" for n in range(3)]


@pytest.mark.parametrize("delimiter", ",;\t|")
def test_csv_however_it_is_saved(reshard, delimiter):
    table = TABLE.replace(",", delimiter)
    expected = [(HEADER + row).replace(",", delimiter) for row in ROWS]
    hinted = f"sep={delimiter}\n{table}"
    for way, data in {"clean": table, "hint": hinted, **saved_as_people_do(table)}.items():
        assert reshard({"A.CSV": data}, "--header") == expected, way
        assert "seems to start with a header" in reshard({"A.CSV": data}, code=1), way


def test_headers_of_other_and_joined_files_stay_out_of_the_data(reshard):
    quoted = '"city","note","size"\n'
    files = {"a": HEADER + ROWS[0] + HEADER + ROWS[1], "b": "", "c": HEADER, "d": quoted + ROWS[2]}
    assert reshard(files, "--header") == [HEADER + row for row in ROWS]


def test_rows_that_equal_the_header_are_counted(cli):
    Path("a.csv").write_text(HEADER + ROWS[0] + HEADER + ROWS[1] + HEADER)
    Path("b.csv").write_text(TABLE)
    flags = "--input-path", "*.csv", "--filetype", "csv", "--header", "--output-path"
    assert "Left out 2 row(s) that equal the header" in cli("rebalance", *flags, "o/x")
    assert rebalance("b.csv", "p/x", 1, filetype="csv", header=True)["repeated_headers"] == 0


@pytest.mark.parametrize(
    "table",
    [
        "id,,body\na1,x,some text\na2,y,more text\n",
        "key,,body\na1,x,some text\na2,y,more text\n",
        "id,,body\na1,x,some text\na2,y,words\n",
        "key,,size\na1,x,1\na2,y,2\n",
        "key,body,\na1,first name,x\na2,last name,y\n",
    ],
)
def test_a_header_may_have_an_empty_name(reshard, table):
    header, *rows = table.splitlines(keepends=True)
    assert reshard({"a": table}, "--header") == [header + row for row in [*rows, ""]]


def test_data_without_a_header(reshard):
    assert reshard({"a": "".join(ROWS[:2]), "b": ROWS[2]}) == ROWS
    assert reshard({"a": HEADER + ROWS[1] + ROWS[2]}, "--no-header") == [HEADER, *ROWS[1:]]
    assert reshard({"a": "a,NA\nb,2\nc,3\n"}) == ["a,NA\n", "b,2\n", "c,3\n"]


@pytest.mark.parametrize(
    "files",
    [
        {"a": "name,city\nAda,London\n"},
        {"a": "x,y\nred,blue\n", "b": "x,y\ngreen,pink\n"},
        {"a": "land,2020,2021\nPeru,1,2\n", "b": "land,2020,2021\nChad,3,4\n"},
        {"a": "when;price\n2024-01-02;1,5\n03.01.2024;\n"},
        {"a": ",score\n0,0.5\n1,0.7\n"},
        {"a": "score\n0.5\n0.7\n"},
        {"a": "1,2\n3,4\n", "b": "x,y\n5,6\n"},
    ],
)
def test_a_plain_header_is_never_taken_for_data(reshard, files):
    assert "Pass --header" in reshard(files, code=1)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a": TABLE, "b": "size,city,note\n1,a,b\n"}, "all files need the same columns"),
        ({"a": TABLE, "b": TABLE.replace(",", ";")}, "b is separated by ';'"),
        ({"a": "Cities of 2024\n\n" + TABLE}, "title or comment above its header"),
        ({"a": "Cities of 2024,,\n" + TABLE}, "title or comment above its header"),
        ({"a": "Where,,Figures\n" + TABLE}, "title or comment above its header"),
        ({"a": TABLE + 'Bern,"open,4\nGraz,,5\n'}, "a: line 6: the row that starts 'Bern"),
        ({"a": TABLE.encode("cp1252")}, "a: line 2: expected utf-8 text"),
        ({"a": b"PK\x03\x04"}, "save it as CSV"),
        ({"a": "\n"}, "holds no rows"),
    ],
)
def test_what_cannot_be_read_names_its_cause(reshard, files, message):
    assert message in reshard(files, "--header", code=1)


@pytest.mark.parametrize(
    ("text", "delimiter"),
    [
        ("a.jpg;0,1;0,25\nb.jpg;0,1;0,2\n", ";"),
        ("a;b;c\n1;2\n3;4;5\n", ";"),
        ('1,"x;y\nz;w"\n2,"u;v"\n', ","),
        ("it's\t'a, b'\nso\t'c, d'\n", "\t"),
        ("0.5\n0.7\n", ","),
        pytest.param(" \n" * 2000 + "1|2\n", "|", id="blank start"),
    ],
)
def test_the_delimiter_is_the_one_that_gives_even_rows(text, delimiter):
    table = open_table(["a"], CsvOptions(header=False), True, lambda _: io.BytesIO(text.encode()))
    assert table.dialect.delimiter == delimiter


def test_long_fields_are_read_and_the_csv_modules_limit_is_kept(reshard):
    limit = csv.field_size_limit()
    rows = [f'1,"{"x" * 9 * limit}\n{"y" * limit}"\n', f"2,{'z' * 2 * limit}\n", "3,c\n"]
    assert reshard({"a": "".join(rows)}, "--no-header") == rows
    assert csv.field_size_limit() == limit


def test_headers_are_compared_to_their_ends(reshard):
    names = ",".join(f"column{n}" for n in range(900))
    files = {"a": f"{names},x\n", "b": f"{names},y\n"}
    assert "need the same columns" in reshard(files, "--header", code=1)


@pytest.mark.parametrize("row", ["x" * 999, '"' + "x\n" * 999 + '"'], ids=["line", "lines"])
def test_a_row_cannot_fill_the_memory(reshard, monkeypatch, row):
    monkeypatch.setattr(decoding, "_CHUNK_BYTES", 16)
    for module in csv_dialect, csv_layout, csv_rows:
        monkeypatch.setattr(module, "MAX_ROW", 100)
    assert "a: line 2: the row" in reshard({"a": f"1,2\n{row}\n"}, "--no-header", code=1)


@given(
    st.lists(st.lists(st.text('a,;"\n é', max_size=6), min_size=2, max_size=3), max_size=8),
    st.sampled_from(",;"),
    st.integers(4, 40),
)
def test_rows_are_those_of_the_csv_module(monkeypatch, table, delimiter, chunk):
    monkeypatch.setattr(decoding, "_CHUNK_BYTES", chunk)
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows(table)
    reader = CsvTable(csv_dialect.Dialect(delimiter), None, CsvOptions(), needs_cells=True)
    batches = reader.rows("a", lambda _: io.BytesIO(text.getvalue().encode()))
    assert [cells for rows in batches for cells in rows.cells()] == table
