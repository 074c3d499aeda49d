import datetime
import sys

import numpy as np
import pytest

from isoeval.base.errors import DataError, UnsupportedError
from isoeval.data.csv_files import open_csv
from isoeval.data.frames import is_frame, is_hf_dataset, open_frame, open_hf_dataset
from isoeval.data.json_files import open_jsonl
from isoeval.data.parquet_files import open_parquet

pytestmark = pytest.mark.frameworks


@pytest.fixture
def load(tmp_path):
    def load(text, name="data.csv"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return (open_jsonl if name.endswith("l") else open_csv)(str(tmp_path / name))

    return load


def plain(value):
    if isinstance(value, dict):
        return {name: plain(column) for name, column in value.items()}
    if isinstance(value, list):
        return [plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


def everything(table):
    return plain(table.read(range(len(table))))


@pytest.mark.parametrize(
    "text",
    [
        "x,label\n1.5,a\n2,b\n",
        "x;label\n1.5;a\n2;b",
        "x\tlabel\r1.5\ta\r2\tb\r",
        "\ufeffx,label\r\n1.5,a\r\n2,b\r\n",
        "\n\nx,label\n\n1.5,a\n,\n  \n,,,\n2,b\n\n",
        "\r\nMy title\r\n\r\nx;label\r\n1.5;a\r\n2;b\r\n",
        '"My\ntitle",\r\n,\r\n"x\n",label\r\n1.5,a\r\n2,b\r\n',
        "\ufeffsep=;\nx;label\n1.5;a\n2;b\n",
        " x ,label \n 1.5 ,a\n2 ,b\n",
        "x, label\n1.5, a\n2, b\n",
        "x,label,,\n1.5,a,,\n2,b,,\n",
        "x,label\n1.5,a,\n2,b,\n",
        "x,label,\n1.5,a\n2,b\n",
        ",x,label\n0,1.5,a\n1,2,b\n",
        "x,label\n1.5,a\r\n2,b\r",
        "Results\nx;label\n1.5;a\n2;b\n",
        'x, label\n1.50, "a"\n2, "b"\n',
        '"x","label"\n"1.5","a"\n"2","b"\n',
    ],
)
def test_a_csv_as_people_save_it_gives_the_clean_result(load, text):
    table = load(text)
    table.check(table.names, numbers=False)
    assert everything(table) == {"x": [1.5, 2.0], "label": ["a", "b"]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("a,b\n", "only a header"),
        ("1,2\n3,4\n", "no header"),
        ("x\n1,5\n2,5\n", "decimal point"),
        ("a,a \n1,2\n", "more than one column named 'a'"),
        ("a,b,c\n1,2\n3,4,5\n6,7,8\n", "line 2 .* fewer cells"),
        ("Title\n\na,b\n1,2\n3,4,5\n6,7\n", "line 5 .* more cells"),
        ("a,b\nx,y,z\nu,v,w\n", "Column 3 .* no name"),
        ('a,b\n1,2\n3,"x\n4,5\n', "line 3 .* quote"),
        ('a\nx\n"y\nz\n', "line 3 .* quote"),
        ("5.1,3.5,small\n4.9,3.0,large\n", "no header"),
        ("good film,pos\nbad film,neg\nfine film,pos\n", "no header"),
        ("good film,1\nbad film,0\n", "no header"),
        ("a,b\né,1\n".encode("cp1252"), "not UTF-8"),
        pytest.param(("a,b\n" + "x,1\n" * 9000 + "é,1\n").encode("cp1252"), r"not UTF-8.*\\xe9,1", id="late"),
        ("a,b\nx,1\n".encode("utf-16"), "not UTF-8"),
        ("a;b\n1,5;2\n2,5;3\n", "row 1 .* column 'a' has '1,5' .* decimal point"),
        *[(f"a,b\n1,2\n3,{cell}\n5,6\n", f"row 2 .* 'b' has '{cell}'") for cell in ["abc", "0x10"]],
        pytest.param("a,b\n" + "1,2\n" * 50_000 + "3,x\n", r"row 50,001 .* 'x'", id="beyond any sample"),
    ],
)
def test_a_bad_csv_gets_a_message_that_names_the_cause(load, text, message):
    def open_and_check():
        table = load(text)
        table.check(table.names, numbers=False)

    with pytest.raises(DataError, match=message):
        open_and_check()


def test_text_stays_as_written(load):
    table = load('text\nNA\nnull\ntrue\n# tag\n"a, ""b""\nc"\nx; y\n2024-01-02\n')
    assert everything(table) == {"text": ["NA", "null", "true", "# tag", 'a, "b"\nc', "x; y", "2024-01-02"]}
    with pytest.raises(DataError, match=r"row 1 .* 'NA'.*--keep"):
        table.check(["text"], numbers=True)
    assert everything(load("code\nint x;\nint y;\n")) == {"code": ["int x;", "int y;"]}
    assert everything(load(f"text,n\n{'x' * 200_000},1\n"))["n"] == [1]


def test_ids_keep_their_text_unless_numbers_are_needed(load):
    table = load("a,b,c,gap,n\n007,1e5,12345678901234567890,1,1\n010,2,3,,2\n")
    batch = table.read([0])
    assert plain(batch) == {"a": ["007"], "b": ["1e5"], "c": ["12345678901234567890"], "gap": [1], "n": [1]}
    assert (batch["gap"].dtype, batch["n"].dtype) == (np.float64, np.int64)
    table.check(["a", "b"], numbers=True)
    assert (everything(table)["a"], everything(table)["b"]) == ([7, 10], [1e5, 2])


@pytest.mark.parametrize(("ending", "text"), [("csv", "a\n1\n"), ("jsonl", '{"a": 1}\n')])
def test_a_path_means_one_file(load, ending, text):
    load(text * 2, f"k=v/a1'.{ending}")
    assert everything(load(text, f"k=v/a[1]*'.{ending}")) == {"a": [1]}


def test_json_lines_keep_their_values(load):
    table = load(
        '\ufeff{"id": "7", "on": "2024-01-02T03:04:05Z", "v": [1, 2], "s": {"DATE": "2024-01-02"}, "x": 1.5, '
        '"y": 1}\n\n'
        '{"id": "8", "v": [3, 4], "x": 2, "y": "n/a", "big": 123456789012345678901234, "tags": ["a"]}\n',
        "data.jsonl",
    )
    assert everything(table) == {
        "id": ["7", "8"],
        "on": ["2024-01-02T03:04:05Z", ""],
        "v": [[1, 2], [3, 4]],
        "s": [{"DATE": "2024-01-02"}, None],
        "x": [1.5, 2],
        "y": ["1", "n/a"],
        "big": ["", "123456789012345678901234"],
        "tags": [[], ["a"]],
    }
    with pytest.raises(DataError, match=r"row 2 .* 'n/a'"):
        table.check_labels(["y"], ())
    for text, message in [("", "no rows"), ('{"a": 1}\n{"a":\n', "line 2 is not JSON"), ("[1]\n", "object a line")]:
        with pytest.raises(DataError, match=message):
            load(text, "data.jsonl")


@pytest.fixture(params=["pandas", "polars", "lazy", "arrow", "stream", "duckdb", "parquet", "hf"])
def typed(request, tmp_path):
    import pyarrow as pa

    arrow = pa.table(
        {
            "x": pa.array([1, 2, 3], "float32"),
            "gap": [1, 2, None],
            "flag": [True, False, True],
            "text": ["a", None, "NA"],
            "spoilt": ["1", "2", "n/a"],
            "kind": pa.array(["u", "v", "u"]).dictionary_encode(),
            "day": [datetime.date(2024, 1, 2), None, None],
            "ids": pa.array([[1, 2], [3, 4], []], pa.list_(pa.int32())),
            "grid": [[[1.0], [2.0]]] * 3,
            "tags": [["a"], [], None],
            "extra": [{"k": 1}] * 3,
        }
    )
    if request.param == "parquet":
        import pyarrow.parquet

        pyarrow.parquet.write_table(arrow, tmp_path / "data.parquet", row_group_size=2)
        return open_parquet(str(tmp_path / "data.parquet"))
    if request.param == "hf":
        import datasets

        return open_hf_dataset(datasets.Dataset(arrow.take([2, 1, 0])).select([2, 1, 0]))
    import duckdb
    import polars

    frame = {
        "pandas": lambda: arrow.to_pandas().astype({"gap": "Int64"}),
        "polars": lambda: polars.from_arrow(arrow),
        "lazy": lambda: polars.from_arrow(arrow).lazy(),
        "arrow": lambda: arrow.to_batches()[0],
        "stream": lambda: arrow.to_reader(1),
        "duckdb": lambda: duckdb.from_arrow(arrow),
    }[request.param]()
    assert is_frame(frame)
    return open_frame(frame)


def test_typed_tables_give_the_same_columns(typed):
    batch = typed.read(range(2))
    assert tuple(batch) == typed.names
    assert [batch[name].dtype for name in ["x", "gap", "flag", "ids"]] == ["float32", "float64", "bool", "int32"]
    assert all(batch[name].flags.writeable for name in ["x", "ids"])
    assert (batch["ids"].shape, batch["grid"].shape) == ((2, 2), (2, 2, 1))
    assert [batch[name] for name in ["text", "kind", "day"]] == [["a", ""], ["u", "v"], ["2024-01-02", ""]]
    batch = typed.read([2, 0, 0])
    assert (plain(batch["ids"]), batch["tags"]) == ([[], [1, 2], [1, 2]], [[], ["a"], ["a"]])
    assert batch["extra"] == [{"k": 1}] * 3
    assert np.isnan(batch["gap"][0])


def test_typed_tables_name_the_cell_that_is_no_number(typed):
    assert [name for name in typed.names if typed.is_numeric(name)] == ["x", "gap", "flag", "spoilt"]
    typed.check(["x", "flag", "ids", "grid"], numbers=True)
    typed.check(["text", "spoilt", "tags"], numbers=False)
    for name in ("gap", "text"):
        with pytest.raises(
            DataError, match=f"row {(2 if name == 'gap' else 1) + bool(typed.path)} .* '{name}' has a blank"
        ):
            typed.check_labels([name], ())
    with pytest.raises(DataError, match="'spoilt' has 'n/a'"):
        typed.check(["spoilt"], numbers=True)


def test_pandas_lets_nan_pass_and_needs_arrow(monkeypatch):
    import pandas as pd

    frame = pd.DataFrame({0: [1.0, np.nan], "mixed": [1, "n/a"], "on": pd.to_datetime(["2024-01-02", None])})
    table = open_frame(frame.assign(z=[1j, 2]))
    table.check(["0", "z"], numbers=True)
    batch = plain(table.read(range(2)))
    assert (batch["on"], batch["mixed"], batch["z"]) == (["2024-01-02 00:00:00", ""], ["1", "n/a"], [1j, 2])
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(UnsupportedError, match=r"isoeval\[data\]"):
        open_frame(frame)


def test_a_single_column_is_no_frame():
    import pandas as pd
    import polars
    import pyarrow as pa

    assert not any(map(is_frame, [pd.Series([1]), polars.Series([1]), pa.chunked_array([[1]]), {"a": [1]}]))


@pytest.mark.parametrize("group", [3000, 20_000])
def test_parquet_is_read_in_any_order_until_it_changes(tmp_path, group):
    import pyarrow as pa
    import pyarrow.parquet as pq

    path = tmp_path / "data.parquet"
    pq.write_table(pa.table({"n": np.arange(20_000)}), path, row_group_size=group, write_statistics=False)
    table = open_parquet(str(path))
    for positions in [*(range(start, start + 700) for start in range(0, 19_000, 1400)), range(9), [19_999, 5, 6000]]:
        assert table.read(positions)["n"].tolist() == list(positions)
    pq.write_table(pa.table({"n": [1.0, np.nan]}), path)
    with pytest.raises(DataError, match="changed"):
        table.read([0])
    with pytest.raises(DataError, match=r"row 2 .* blank"):
        open_parquet(str(path)).check_labels(["n"], ())
    path.write_text("a,b\n")
    with pytest.raises(DataError, match="as Parquet"):
        open_parquet(str(path))


@pytest.mark.parametrize("form", [None, "numpy", "torch", "pandas", "arrow", "polars"])
def test_hugging_face_formats_give_the_same_rows(form):
    import datasets
    from PIL import Image

    columns = {"n": [0, 1, 2], "text": ["a", "b", None], "image": [Image.new("RGB", (2, 2))] * 3, "hidden": [0] * 3}
    dataset = datasets.Dataset.from_dict(columns).select([1, 2, 0]).with_format(form, columns=["n", "text", "image"])
    assert is_hf_dataset(dataset)
    table = open_hf_dataset(dataset)
    table.check(table.names, numbers=False)
    batch = table.read(range(2))
    assert table.names == ("n", "text", "image")
    assert (plain(batch["n"]), batch["text"]) == ([1, 2], ["b", ""])
    assert isinstance(batch["image"][0], Image.Image) == (form not in ("numpy", "torch"))


def test_a_hugging_face_transform_names_the_columns():
    import datasets

    dataset = datasets.Dataset.from_dict({"text": ["a", "bc"]})
    table = open_hf_dataset(dataset.with_transform(lambda rows: {"size": [len(text) for text in rows["text"]]}))
    table.check(["size"], numbers=True)
    assert table.is_numeric("size")
    assert everything(table) == {"size": [1, 2]}
    with pytest.raises(DataError, match="'train', 'test'"):
        open_hf_dataset(datasets.DatasetDict(train=dataset, test=dataset))
