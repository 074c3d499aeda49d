"""Tables and folders of images, through evaluate and the command line."""

import numpy as np
import pandas as pd
import pytest

import isoeval
from isoeval import DataError, IsoevalWarning, evaluate
from tests.support import classifier, classifier_logits, cli, samples

pytestmark = pytest.mark.frameworks

X, Y = samples()
NAMES = ["cat", "dog", "ant"]
FRAME = pd.DataFrame({**dict(zip("dcba", X.T.astype("float64"), strict=True)), "label": [NAMES[y] for y in Y]})


def written(path, write, **options):
    write(path, **options)
    return path


def hugging_face(format):
    import datasets

    return datasets.Dataset.from_pandas(FRAME).with_format(format)


TABLES = {
    "csv": lambda tmp: written(tmp / "d.csv", FRAME.to_csv, index=False),
    "saved by a spreadsheet": lambda tmp: written(
        tmp / "D.CSV",
        FRAME.rename(columns={"label": "Label "}).to_csv,
        sep=";",
        encoding="utf-8-sig",
        lineterminator="\r\n",
    ),
    "tsv": lambda tmp: str(written(tmp / "d.tsv", FRAME.to_csv, sep="\t", index=False)),
    "jsonl": lambda tmp: written(tmp / "d.jsonl", FRAME.to_json, orient="records", lines=True, double_precision=15),
    "parquet": lambda tmp: written(tmp / "d.parquet", FRAME.to_parquet),
    "pandas": lambda tmp: FRAME,
    "polars": lambda tmp: __import__("polars").from_pandas(FRAME),
    "arrow": lambda tmp: __import__("pyarrow").table(FRAME),
    **{f"datasets as {f}": lambda tmp, f=f: hugging_face(f) for f in (None, "pandas", "arrow", "numpy", "torch")},
}


@pytest.mark.parametrize("kind", TABLES)
def test_numeric_columns_are_stacked_in_their_order_and_text_labels_are_numbered(framework, kind, tmp_path):
    run = evaluate(classifier(framework), TABLES[kind](tmp_path), classes=NAMES, metrics="accuracy", batch_size=5)
    np.testing.assert_allclose(run.read("outputs/output"), classifier_logits(X), atol=1e-5)
    assert run.read("labels/label").tolist() == Y.tolist()
    assert run.metrics == {"accuracy": np.mean(classifier_logits(X).argmax(1) == Y)}
    assert isoeval.compare(run, evaluate(classifier_logits, (X, Y))).inputs == "same"


def table(folder, text):
    (folder / "d.csv").write_text(text)
    return folder / "d.csv"


def test_columns_go_to_parameters_of_their_names_and_integers_stay_token_ids(tmp_path):
    import torch

    file = table(tmp_path, "id,b,a\n007,1,2\n008,3,0\n")
    run = evaluate(lambda a, b: a - b, file, keep="id")
    assert (run.read("output").tolist(), run.read("id")) == ([1, -3], ["007", "008"])
    assert evaluate(lambda x: x, file, inputs=["a", 1]).read("output").tolist() == [[2, 1], [0, 3]]
    assert evaluate(torch.nn.Embedding(4, 5), file, keep="id").read("output").shape == (2, 2, 5)
    assert evaluate(torch.nn.Linear(1, 5), file, inputs="a").read("output").shape == (2, 5)
    assert evaluate(lambda a, b: a - b, pd.DataFrame([[1, 2], [3, 0]])).read("output").tolist() == [-1, 3]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("a,b,label\n1,2,0\n3,many,1\n5,6,0\n", {}, "row 2.*'b'.*'many'"),
        ("a,b,label\n1,2,0\n3,4,\n", {}, "row 2.*'label'.*blank"),
        ("a,name,label\n1,x,0\n3,y,1\n", {}, "'name'.*keep="),
        ("a,b,label\n1,2,cat\n3,4,cow\n", {"classes": NAMES}, "Sample 1 has 'cow'.*'cat', 'dog'"),
        ("a,b,label\n1,2,cat\n", {"classes": ["cat", "cat"]}, "several classes"),
        ("a,b,label\n1,2,cat\n", {"classes": "absent.txt"}, "absent.txt"),
        ("a,b,label\n1,2,cat\n", {"metrics": "accuracy"}, "classes="),
        ("a,b,label\n1,2,cat\n", {"labels": "target"}, "'target'.*'label'"),
    ],
)
def test_a_bad_table_is_named(text, options, message, tmp_path):
    with pytest.raises(isoeval.IsoevalError, match=message):
        evaluate(lambda x: x, table(tmp_path, text), **options)


def test_classes_come_as_a_string_a_file_a_dict_or_numerals(tmp_path):
    (tmp_path / "names.txt").write_bytes("\ufeffcat \r\ndog\r\nant\r\n\r\n".encode())
    for classes in ("cat, dog,ant", tmp_path / "names.txt", {2: "ant", 0: "cat", 1: "dog"}):
        assert evaluate(lambda x: x, FRAME, classes=classes).read("label").tolist() == Y.tolist()
    assert evaluate(lambda x: x, (X, 2 * Y - 1), classes="-1,1,3").read("labels").tolist() == Y.tolist()
    assert evaluate(lambda x: x, (X, Y), classes=NAMES).read("labels").tolist() == Y.tolist()
    tags = evaluate(lambda x: x, {"x": X[:2], "labels": [["dog", "cat"], ["ant"]]}, classes=NAMES).read("labels")
    assert [row.tolist() for row in tags] == [[1, 0], [2]]


def test_preprocess_gets_the_text_and_postprocess_its_result(tmp_path):
    def tokenize(texts):
        return {"ids": [[len(text), 1] for text in texts], "mask": np.ones((len(texts), 2))}

    file = table(tmp_path, 'idx,sentence,label\n0,"a, b",1\n1,,0\n')
    with pytest.warns(IsoevalWarning, match="'sentence' is taken for the input, and 'idx' not used"):
        run = evaluate(lambda mask, ids: ids * mask, file, preprocess=tokenize, postprocess=lambda o, b: o - b["mask"])
    assert run.read("output").tolist() == [[3, 0], [-1, 0]]
    pairs = table(tmp_path, "first,second\nab,c\n")
    for preprocess in (
        lambda second, first: [first[0] + second[0]],
        lambda a, b: [a[0] + b[0]],
        lambda d: [d["first"][0] + "c"],
    ):
        assert evaluate(lambda x: x, pairs, preprocess=preprocess).read("output") == ["abc"]
    with pytest.raises(DataError, match=r"list of texts.*preprocess="):
        evaluate(classifier("torch"), pairs, inputs="first")


MODEL = """
import numpy as np
def net(pixels): return pixels.mean((1, 2))
def prepare(images): return np.stack([np.asarray(image.resize((4, 4)), "float32") for image in images])
"""


def test_a_folder_of_images_from_the_command_line(tmp_path):
    from PIL import Image

    (tmp_path / "m.py").write_text(MODEL)
    for number, colour in enumerate(["red", "blue", "lime", "blue"]):
        (tmp_path / "photos" / colour).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (5 + number, 6), colour).save(tmp_path / "photos" / colour / f"{number}.png")
    common = ["--data", "photos", "--preprocess", "m.py:prepare", "--metric", "accuracy", "--classes", "red,lime,blue"]
    done = cli("run", "m.py:net", *common, "--out", "run", cwd=tmp_path)
    assert done.stderr.splitlines()[0] == (
        "inputs: image (preprocessed); labels: label; classes: red, lime, blue; kept: file; samples: 4"
    )
    run = isoeval.open_run(tmp_path / "run")
    assert (run.metrics, run.read("file")) == ({"accuracy": 1}, ["blue/1.png", "blue/3.png", "lime/2.png", "red/0.png"])
    assert "3 samples, same inputs" in cli("compare", "run", "m.py:net", *common, "--limit", 3, cwd=tmp_path).stdout
    own = evaluate(lambda images: [image.width for image in images], tmp_path / "photos")
    assert (own.read("label").tolist(), own.read("output").tolist()) == ([0, 0, 1, 2], [6, 8, 7, 5])


def test_tables_as_pandas_writes_them(tmp_path):
    import pyarrow
    from PIL import Image

    def lengths(texts):
        return np.array([len(text) for text in texts])

    for texts in (["good; fun", "bad; dull", "ok; so"], ["a", "", "b"], ["5", "1984", "good"]):
        file = written(tmp_path / "t.csv", pd.DataFrame({"text": texts}).to_csv, index=False)
        assert evaluate(lambda x: x, file, inputs="text", preprocess=lengths).read("output").tolist() == list(
            map(len, texts)
        )
    frame = pd.DataFrame([[0.5, True, 2], [1.5, False, 3]], index=[7, 3])
    for data in (written(tmp_path / "n.csv", frame.to_csv, index=False), pyarrow.table(frame.rename(columns=str))):
        assert evaluate(lambda x: x, data).read("output").tolist() == [[0.5, 1, 2], [1.5, 0, 3]]
    assert evaluate(lengths, pd.Series(["a", "bb"], index=[5, 2])).read("output").tolist() == [1, 2]
    images = [Image.new("L", (width, 2)) for width in (1, 2, 3)]
    assert evaluate(lambda x: x, images, preprocess=lambda batch: [i.width for i in batch]).read("output").tolist() == [
        1,
        2,
        3,
    ]
    with pytest.raises(DataError, match="'y' could be the labels or a coordinate"):
        evaluate(lambda points: points, pd.DataFrame(X[:, :3], columns=list("xyz")))
