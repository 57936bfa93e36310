"""`convert` on CSV and JSON Lines, as people save them."""

import json
from pathlib import Path

import pytest
from converted import convert, read_back, stored
from corpora import COMPRESSORS, as_parquet, piped
from support import contents, saved_as_people_do

from tfbridge import FixedLen, TFBridgeError, VarLen
from tfbridge.tools.inputs import decoding

pytestmark = pytest.mark.usefixtures("cli")
CSV = 'city,size,share,open,day\n"Köln\nam ""Rhein""",1,0.5,True,2024-01-02\nNA,NA,-2,false,\n'
ROWS = [
    {
        "city": ['Köln\nam "Rhein"'.encode()],
        "size": [1],
        "share": [0.5],
        "open": [1],
        "day": [b"2024-01-02"],
    },
    {"city": [b"NA"], "share": [-2], "open": [0]},
]
JSON_LINES = (
    '{"city": "Köln\\nam \\"Rhein\\"", "size": 1, "share": 0.5, "open": true, '
    '"day": "2024-01-02"}\n'
    '{"open": false, "share": -2, "city": "NA", "size": null}\n'
)


@pytest.fixture(params=[16, 1 << 20], ids=["small batches", "one batch"])
def read(request, monkeypatch):
    monkeypatch.setattr(decoding, "_CHUNK_BYTES", request.param)

    def run(data, name="a.csv", **options):
        Path(name).write_bytes(data.encode() if isinstance(data, str) else data)
        return stored(convert(name, **options))

    return run


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("A.CSV", CSV),
        ("a.tsv", CSV.replace(",", "\t")),
        ("a.csv", CSV.replace(",", "|")),
        ("a.jsonl", JSON_LINES),
        ("nameless", JSON_LINES),
    ],
    ids=["csv", "tsv", "bars", "jsonl", "nameless"],
)
def test_however_it_is_saved(read, name, text):
    packed = {ending: pack(text.encode()) for ending, pack in COMPRESSORS.items()}
    for way, data in {"clean": text, **saved_as_people_do(text), **packed}.items():
        assert read(data, name) == ROWS, way


@pytest.mark.parametrize(
    ("cells", "values", "warns"),
    [
        (["1", " -2 ", "+3", str(2**63 - 1)], [1, -2, 3, 2**63 - 1], None),
        (
            ["1"] * 9 + ["2.5", "1e3", "-inf", ".5"],
            [1.0] * 9 + [2.5, 1e3, -float("inf"), 0.5],
            None,
        ),
        (["NA"] * 9 + ["1", "null"], [None] * 9 + [1, None], None),
        (["NA"] * 9 + [" DE", ""], [b"NA"] * 9 + [b" DE", None], None),
        (["true"] * 9 + ["maybe"], [b"true"] * 9 + [b"maybe"], None),
        (["1.0"] * 9 + ["Total"], [b"1.0"] * 9 + [b"Total"], "data row 10 has 'Total'"),
        (["10115"] * 9 + ["01067"], [b"10115"] * 9 + [b"01067"], "data row 10 has '01067'"),
        (["1", "9" * 25], [b"1", b"9" * 25], "kept as text"),
        (["1.2.3", "10.0.0.1"], [b"1.2.3", b"10.0.0.1"], None),
    ],
)
def test_a_column_has_the_type_that_fits_all_its_cells(read, cells, values, warns):
    found = read("n,x\n" + "".join(f"0,{cell}\n" for cell in cells), warns=warns)
    assert repr([record.get("x", [None])[0] for record in found]) == repr(values)


def test_types_that_are_asked_for(read):
    types = {"a": "int64", "b": "text", "c": "float32", "d": "int64"}
    expected = {"a": [7], "b": [b"1.50"], "c": [2.0], "d": [3]}
    assert repr(read("a,b,c,d\n007,1.50,2,3.0\n", types=types)) == repr([expected])
    assert read('{"a": 1.0}\n{"a": "x"}\n', "a.jsonl", types={"a": "text"}) == [
        {"a": [b"1.0"]},
        {"a": [b"x"]},
    ]


def test_a_misspelt_column_is_refused_and_an_empty_one_is_not(read):
    with pytest.raises(ValueError, match="no row has the column 'b'"):
        read("a\n1\n", types={"b": "text"})
    with pytest.raises(ValueError, match="no row has the column 'lable'"):
        read('{"a": 1, "label": 2}\n' * 2, "a.jsonl", columns=["a", "lable"])
    assert read("a,b\n1,\n", types={"b": "int64"}) == [{"a": [1]}]
    assert read("a,b\n1,2\n", types={"b": "int64"}, columns=["a"]) == [{"a": [1]}]
    assert read('{"a": 1, "o": {"b": null}}\n', "a.jsonl", types={"o/b": "text"}) == [{"a": [1]}]


def test_a_second_header_does_not_become_a_record(read):
    text = "Details,Values\nname,size\n" + "a,1\n" * 9
    with pytest.raises(TFBridgeError, match=r"data row 1 has 'size' .* header.*Values=text"):
        read(text)
    assert len(read(text, types={"Values": "text"})) == 10
    assert len(read(text + "b,some\n", warns="mostly numbers")) == 11


def test_numbers_in_strings_take_a_type_too(read):
    texts = ["2,192,098", "1,250", "7"]
    lines = "".join(json.dumps({"x": text}) + "\n" for text in texts)
    for name, data in ("a.jsonl", lines), ("a.parquet", as_parquet({"x": texts})):
        for kind in "int64", "float32":
            assert read(data, name, types={"x": kind}) == [{"x": [n]} for n in (2192098, 1250, 7)]
    with pytest.raises(TFBridgeError, match="1,250"):
        read('{"x": "1,250"}', "a.jsonl", types={"x": "float32"})


def test_in_a_single_column_a_row_may_equal_the_header(read):
    assert read("word\nwood\nword\n") == [{"word": [b"wood"]}, {"word": [b"word"]}]


@pytest.mark.parametrize(
    ("cells", "kind", "options", "values"),
    [
        (["2,192,098", "-1,250", "12", "12,34,567"], "int64", {}, [2192098, -1250, 12, 1234567]),
        (["1,250"], "int64", {}, [1250]),
        (["1 250", "1'250", "1\u202f250"], "int64", {}, [1250] * 3),
        (["2,192,098", "1,250", "1,250.5"], "float32", {}, [2192098, 1250, 1250.5]),
        (["1,250"], "float32", {"decimal": "."}, [1250]),
        (["1,250", "2.192.098,5"], "float32", {"decimal": ","}, [1.25, 2192098.5]),
    ],
)
def test_digits_in_groups_are_numbers_once_the_type_is_given(read, cells, kind, options, values):
    text = "n,x\n" + "".join(f'0,"{cell}"\n' for cell in cells)
    assert [row["x"][0] for row in read(text, types={"x": kind}, **options)] == values


@pytest.mark.parametrize(
    ("text", "kind", "message"),
    [
        ('n,x\n0,"1,250"\n', "float32", "'1,250' can be read in two ways.*--decimal"),
        ("n;x\n0;12.000\n", "int64", "'12.000' can be read in two ways.*--decimal"),
        ('n,x\n0,"8,20"\n', "int64", "expected a number"),
        ('n,x\n0,"0,250"\n', "int64", "expected a number"),
        ('n,x\n0,"1,2345"\n', "float32", "expected a number"),
    ],
)
def test_what_is_not_plainly_grouped_is_refused(read, text, kind, message):
    with pytest.raises(TFBridgeError, match=message):
        read(text, types={"x": kind})


def test_a_space_after_each_delimiter(read):
    assert read('a, b, c\n1, "x, ""y""", z \n') == [{"a": [1], "b": [b'x, "y"'], "c": [b"z "]}]
    assert read("a,b\n1, x\n") == [{"a": [1], "b": [b" x"]}]


def test_points_that_group_beside_decimal_commas_are_named(cli):
    Path("a.csv").write_text("x;y\n0,25;12.000\n")
    assert "has '12.000' in the column 'y'" in cli("convert", "a.csv", "out/x", code=1)


def test_a_comma_between_tabs_is_not_taken_for_a_decimal_mark(cli):
    Path("a.tsv").write_text("text\tlabels\nso sad\t8,20\nfine\t27\n")
    assert "has '8,20' in the column 'labels'" in cli("convert", "a.tsv", "out/x", code=1)


def test_decimal_commas():
    Path("a.csv").write_text("x;y\n1,5;1,234\n2;-0,25\n")
    assert read_back(convert("a.csv"))[0] == {"x": 1.5, "y": pytest.approx(1.234)}
    Path("a.csv").write_text('x,y\n"1,250",a\n')
    assert read_back(convert("a.csv", decimal=",")) == [{"x": 1.25, "y": b"a"}]


@pytest.mark.parametrize(
    "cell", ["1,234", "1.234,50", "1 234", "1'234.5", "$5", "5 €", "12%", "(3)"]
)
def test_formatted_numbers_are_not_guessed_at(cli, cell):
    Path("a.csv").write_text(f'name,x\na,1\nb,"{cell}"\n', "utf-8")
    message = cli("convert", "a.csv", "out/x", code=1)
    assert f"a.csv: data row 2 has {cell!r} in the column 'x'" in message
    assert "--type x=text" in message and contents(Path("out")) == {}
    assert '"x": FixedLen((), "bytes")' in cli("convert", "a.csv", "out/x", "--type", "x=text")


def test_headers(read):
    assert read("sep=:\na:b\nx,y:1\n") == [{"a": [b"x,y"], "b": [1]}]
    assert read(",a , b\n0,x,1\n") == [{"0": [0], "a": [b"x"], "b": [1]}]
    assert read("x,1\ny,2\n", header=False)[0] == {"0": [b"x"], "1": [1]}
    assert read("x,1\ny,2\n", names=["a", "b"], columns=["b"]) == [{"b": [1]}, {"b": [2]}]
    assert read("x,2020\ny,2\n", header=True) == [{"x": [b"y"], "2020": [2]}]
    assert read("x,y\n1,2\n", header=True, names=["a", "b"]) == [{"a": [1], "b": [2]}]


def test_rows_that_are_left_out_are_counted(cli):
    Path("a.csv").write_text("a,b\n1,\n,\n\na,b\n0.5,x\n,\n")
    report = json.loads(cli("convert", "a.csv", "out/x", "--json"))
    assert (report["records"], report["repeated_headers"], report["empty_rows"]) == (2, 1, 2)
    printed = cli("convert", "a.csv", "out/x", "--overwrite")
    assert "1 row(s) that equal the header" in printed and "2 row(s) that hold nothing" in printed
    assert printed.endswith(f"features = {report['spec']}\n")


@pytest.mark.parametrize(
    ("name", "data", "flags", "message"),
    [
        ("a.csv", "a,b\n1,2\n3,4\n1,2,3\n", "", "a.csv: data row 3: expected 2 fields, found 3"),
        ("a.csv", 'a,b\n1,"2\n', "", "a quote that is not closed"),
        ("a.csv", "a,a\n1,2\n", "", "two columns named 'a'"),
        ("a.csv", "x,1\ny,2\n", "", "which may be data. Pass --header"),
        ("a.csv", "id,n\ny,2\n", "--names a b", "seems to start with a header"),
        ("a.csv", "Report\nid,n\nx,1\ny,2\n", "", "a title or comment above its header"),
        ("a.csv", "a,b\n", "", "a.csv holds no rows"),
        ("a.csv", "a\n1\nx\n", "--type a=int64", "data row 2: column 'a': expected a number"),
        ("a.csv", "a\ncafé\n".encode("cp1252"), "", "line 2: expected utf-8"),
        ("a.txt", "a,b\n1,2\n", "", "--input-format"),
        ("a.jsonl", '{"a": 1}\n\n{"a": "x"}\n', "", "a.jsonl: line 3: column 'a' holds text"),
        ("a.jsonl", '{"a": 1}\n{"a": 2', "", "a.jsonl: line 2: expected one JSON object"),
        ("a.jsonl", '{"a": 1}{"a": 2}\n', "", "line 1: expected one JSON object"),
        ("a.jsonl", "null\n", "", "line 1: expected one JSON object"),
        ("a.jsonl", '{"a": "\\ud83d"}', "", "half of a surrogate pair"),
        ("a.jsonl", f'{{"a": {2**70}}}', "", "does not fit in 64 bits"),
        ("a.jsonl", '{"a":' + "[" * 10**5 + "]" * 10**5 + "}", "", "line 1: expected"),
        (
            "a.jsonl",
            "".join(f'{{"m": {{"{n}": 1}}}}\n' for n in range(12_000)),
            "",
            "--type m=json",
        ),
        ("a.jsonl.gz", COMPRESSORS["gz"](b'{"a": 1}\n')[:-2], "", "a.jsonl.gz: the Zstandard"),
        ("a.parquet", as_parquet({"a": [1]})[:-2], "", "a.parquet: expected a whole Parquet file"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_what_cannot_be_read_names_its_cause(cli, name, data, flags, message):
    Path(name).write_bytes(data.encode() if isinstance(data, str) else data)
    assert message in cli("convert", name, "out/x", *flags.split(), code=1)
    assert contents(Path("out")) == {}


def test_json_that_pyarrow_would_change(read):
    lines = '{"at": ["2024-01-02T03:04:05"], "o": {"at": "2024-01-02"}, "n": [null, 1]}\n'
    assert read(lines, "a.jsonl", warns="nulls inside its lists") == [
        {"at": [b"2024-01-02T03:04:05"], "o/at": [b"2024-01-02"], "n": [1], "n/nulls": [0]}
    ]


@pytest.mark.parametrize("kind", ["csv", "jsonl", "parquet"])
def test_standard_input(cli, monkeypatch, kind):
    data = {
        "csv": b"a\n1\n0.5\n",
        "jsonl": b'{"a":1}\n{"a":0.5}',
        "parquet": as_parquet({"a": [1, 0.5]}),
    }
    with piped(monkeypatch, data[kind]):
        cli("convert", "-", "out/x", *["--input-format", "csv"] * (kind == "csv"))
    assert stored({"files": "out"}) == [{"a": [1]}, {"a": [0.5]}]


def test_the_columns_in_folders_names_are_kept():
    for folder in "year=2023/land=A%2FB", "year=2024/land=__HIVE_DEFAULT_PARTITION__":
        Path("run=1", folder).mkdir(parents=True)
        Path("run=1", folder, "part.parquet").write_bytes(as_parquet({"x": [5]}))
    report = convert("run=1/**/*.parquet")
    assert stored(report) == [
        {"x": [5], "year": [2023], "land": [b"A/B"]},
        {"x": [5], "year": [2024]},
    ]
    assert report["features"]["land"] == VarLen("bytes")
    report = convert("run=1/**/*.parquet", columns=["year"])
    assert (report["records"], report["features"]) == (2, {"year": FixedLen((), "int64")})
