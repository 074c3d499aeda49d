"""Data as people get it gives the right rows, or is refused with its cause."""

import gzip
import json

import numpy as np
import pandas as pd
import pytest

from isoeval import DataError, Metric, MetricError, compare, evaluate

pytestmark = pytest.mark.frameworks


def same(x):
    return x


@pytest.fixture
def file(tmp_path):
    def file(text, name="d.csv"):
        (tmp_path / name).write_bytes(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode())
        return tmp_path / name

    return file


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("d.csv.gz", "text\na b\n007\n"),
        ("d.tsv.gz", "text\tlabel\na b\t1\n007\t0\n"),
        ("d.txt", "a b\r\n\r\n007"),
        ("d.json", json.dumps([{"text": "a b"}, {"text": "007"}], indent=1)),
        ("d.json", lines({"text": "a b"}, {"text": "007"})),
        ("d.jsonl.gz", lines({"text": "a b"}, {"text": "007"})),
    ],
)
def test_each_kind_of_text_file(file, name, text):
    assert evaluate(same, file(text, name), inputs="text", preprocess=same).read("output") == ["a b", "007"]


@pytest.mark.parametrize(
    ("name", "text", "texts"),
    [
        ("d.csv", '"answer","label"\n"72",1\n"1999",0\n', ["72", "1999"]),
        ("d.csv", "code,label\n72,1\n007,0\n", ["72", "007"]),
        ("d.csv", "text,label\n72,1\n1984,0\n", ["72", "1984"]),
        ("d.csv", "Text\ngood; cheap\nbad; slow\n", ["good; cheap", "bad; slow"]),
        ("d.tsv", 'text\tlabel\n"Hello," he said\t1\nb\t0\n', ['"Hello," he said', "b"]),
        ("d.tsv", 'text\tlabel\n"Go\t1\non\t0\nend "\t1\n', ['"Go', "on", 'end "']),
        ("d.tsv", 'label\ttext\n1\t"Go\n0\tend"\n', ['"Go', 'end"']),
        ("d.tsv", 'text\tlabel\n"a ""b""\nc"\t1\n"d\te\nf"\t0\n', ['a "b"\nc', "d\te\nf"]),
    ],
)
def test_texts_arrive_as_written(file, name, text, texts):
    assert evaluate(same, file(text, name), preprocess=same).read("output") == texts


@pytest.mark.parametrize(
    ("labels", "classes"),
    [("3.1 3.10 3.2", "3.1,3.10,3.2"), ("1.2 1.2.3 2", "1.2,1.2.3,2"), ("00 01 02", None), ("False True True", None)],
)
def test_labels_keep_their_text_and_become_numbers_where_needed(file, labels, classes):
    right = [0, 1, 1] if "True" in labels else [0, 1, 2]
    data = file("x,label\n" + "".join(f"{x},{label}\n" for x, label in zip(right, labels.split(), strict=True)))
    metrics = {"accuracy": "accuracy", "own": Metric(lambda y, p: np.mean(y == p), takes="classes")}
    assert evaluate(lambda x: np.eye(3)[x], data, classes=classes, metrics=metrics).metrics == {"accuracy": 1, "own": 1}
    run = evaluate(lambda x: [labels.split()[n] for n in x], data, metrics="accuracy")
    assert (run.metrics, run.read("label")) == ({"accuracy": 1}, labels.split())


def test_answers_in_text_match_whole_numbers_and_json_may_mix_true_and_one(file):
    assert evaluate(lambda x: ["72", "8"], file("x,label\n1,72\n2,9\n"), metrics="accuracy").metrics["accuracy"] == 0.5
    mixed = file(lines({"x": True, "label": True}, {"x": False, "label": 0}), "d.jsonl")
    run = evaluate(same, mixed)
    assert (run.read("label").tolist(), run.read("output").dtype) == ([1, 0], bool)


def test_kept_columns_are_exact(file, tmp_path):
    ids = [2**53 + 1, None]
    frame = pd.DataFrame({"x": [1.0, 2.0], "id": pd.array(ids, dtype="Int64")})
    frame.to_parquet(tmp_path / "d.parquet")
    for data in (frame, tmp_path / "d.parquet", file(lines(*({"x": 1, "id": n} for n in ids)), "d.jsonl")):
        assert evaluate(same, data, keep="id").read("id") == [str(ids[0]), ""]
    data = file(f"x,label,weight,id\n1.50,1,0.50,{ids[0]}\n2.50,2,1.50,3\n")
    weighted = Metric(lambda y, p: (p - y["label"]) @ y["weight"], name="m", label=["label", "weight"])
    run = evaluate(same, data, keep=["weight", "id"], metrics=weighted, inputs="x", preprocess=same)
    assert (run.read("weight"), run.read("id").tolist(), run.metrics) == (["0.50", "1.50"], [ids[0], 3], {"m": 1})


def test_a_padded_index_and_negative_zero_are_numbers(file):
    run = evaluate(same, file("index,x,label\n01,1,-0.0\n00,2,0.0\n"))
    assert (run.read("output").tolist(), run.read("label").tolist()) == ([2, 1], [0, 0])


def test_missing_features_are_nan_and_missing_labels_are_refused(file, tmp_path):
    frame = pd.DataFrame({"a": [1, 2], "b": pd.array([None, 3], dtype="Int64")})
    frame.to_parquet(tmp_path / "d.parquet")
    rows = lines({"a": 1}, {"a": 2, "b": 3})
    for data in (frame, tmp_path / "d.parquet", file("a,b\n1,n/a\n2,3\n"), file(rows, "d.jsonl")):
        np.testing.assert_array_equal(evaluate(same, data).read("output"), [[1, np.nan], [2, 3]])
        with pytest.raises(DataError, match=r"column 'b' has .* every sample needs one"):
            evaluate(same, data, labels="b")
    for data in (file("x,label\n1,a\n2, \n"), pd.DataFrame({"x": [1, 2], "label": ["a", None]})):
        with pytest.raises(DataError, match="'label' has a blank"):
            evaluate(same, data)
    assert evaluate(same, file(lines({"x": 1, "label": ""}), "e.jsonl")).read("label") == [""]


@pytest.mark.parametrize("last", ["Total,26,15", ",26,15", "Average,6.5,3.75"])
def test_a_row_of_totals_is_refused(file, last):
    rows = "shop,a,target\np,5,1\nq,6,2\nr,7,4\ns,8,8\n"
    with pytest.raises(DataError, match=r"sums up the others.*limit=4"):
        evaluate(same, file(f"{rows}{last}\n"), keep="shop")
    assert len(evaluate(same, file(f"{rows}{last}\n"), keep="shop", limit=4)) == 4
    assert len(evaluate(same, file(f"{rows}total,9,3\n"), keep="shop")) == 5


def test_long_files_are_read_in_parts_with_one_type_for_each_column(file):
    rows = [{"x": n, "v": [n, 1], "docs": {f"d{n}": 1}} for n in range(20_000)]
    rows[-1].update(x=0.5, v=[0.5, 1], late="z")
    run = evaluate(lambda x, v: x + v[:, 0], file(lines(*rows), "d.jsonl"), inputs=["x", "v"], keep="late")
    assert (run.read("output").tolist(), run.read("late")[-2:]) == ([*range(0, 39_998, 2), 1], ["", "z"])


def test_shards_are_one_table_in_the_order_of_their_numbers(tmp_path):
    for number in (10, 2, 1):
        pd.DataFrame({"x": [number] * 3}).to_parquet(tmp_path / f"test-{number}.parquet")
    for data in (tmp_path, f"{tmp_path}/test-*.parquet"):
        assert evaluate(same, data, batch_size=2).read("output").tolist() == [1] * 3 + [2] * 3 + [10] * 3
    pd.DataFrame({"y": [1]}).to_parquet(tmp_path / "train-1.parquet")
    with pytest.raises(DataError, match="splits 'test', 'train'"):
        evaluate(same, tmp_path)
    with pytest.raises(DataError, match="differ in their columns"):
        evaluate(same, f"{tmp_path}/*.parquet")


def test_class_labels_and_images_of_a_hugging_face_dataset(tmp_path):
    import datasets
    import torch
    from PIL import Image

    names = ["blue", "red", "lime"]
    data = datasets.Dataset.from_dict({"image": [Image.new("RGB", (2, 2), name) for name in names], "label": [0, 1, 2]})
    data = data.cast_column("label", datasets.ClassLabel(names=names))
    data.to_parquet(tmp_path / "d.parquet")
    options = {
        "preprocess": lambda images: np.float32([image.getpixel((0, 0)) for image in images]),
        "metrics": "accuracy",
    }
    module = torch.nn.Identity()
    module.config = type("Config", (), {"id2label": {0: "RED", 1: "LIME", 2: "BLUE"}})
    for source in (data, data.to_iterable_dataset(), tmp_path / "d.parquet"):
        assert evaluate(same, source, classes="red,lime,blue", **options).metrics == {"accuracy": 1}
        assert evaluate(module, source, **options).metrics == {"accuracy": 1}
        assert evaluate(same, source, classes="a,b,c", **options).read("label").tolist() == [0, 1, 2]
        with pytest.raises(DataError, match="numbers its classes as 'blue', 'red', 'lime'"):
            evaluate(same, source, classes="red,green,blue", **options)


def test_sounds_in_parquet_are_decoded(tmp_path):
    import pyarrow as pa
    import pyarrow.parquet as pq
    import soundfile

    soundfile.write(tmp_path / "a.wav", np.tile([0.5, 0.0], (80, 1)), 8000)
    features = {"huggingface": json.dumps({"info": {"features": {"audio": {"_type": "Audio"}}}})}
    for name, content in (("good", (tmp_path / "a.wav").read_bytes()), ("bad", b"no sound")):
        table = pa.table({"audio": [{"bytes": content, "path": "a.wav"}]}, metadata=features)
        pq.write_table(table, tmp_path / f"{name}.parquet")
    options = {"preprocess": lambda sounds: np.array([[s["array"].sum(), s["sampling_rate"]] for s in sounds])}
    assert evaluate(same, tmp_path / "good.parquet", **options).read("output").tolist() == [[20, 8000]]
    with pytest.raises(DataError, match=r"sound a\.wav in .* cannot be read"):
        evaluate(same, tmp_path / "bad.parquet", **options)


def test_an_estimator_gets_its_columns_by_name_and_its_scores_their_classes(file):
    from sklearn.linear_model import LogisticRegression

    features = pd.DataFrame(np.random.default_rng(0).normal(size=(60, 3)), columns=["age", "income", "debt"])
    labels = np.where(features["age"] > features["debt"], 5, 1)
    estimator = LogisticRegression().fit(features, labels)
    data = file(features[["debt", "age", "income"]].assign(label=labels, note=3).to_csv(index=False))
    for method in (estimator, estimator.predict, estimator.predict_proba):
        assert evaluate(method, data, metrics="accuracy").metrics == {"accuracy": estimator.score(features, labels)}
    with pytest.raises(DataError, match="fitted on the columns 'debt'"):
        evaluate(estimator.predict, features.rename(columns={"debt": "loans"}))


@pytest.mark.parametrize("classes", [(1, 2), (-1, 1), ("neg", "pos"), (False, True), (0.0, 1.0)])
def test_an_estimators_classes_hold_for_any_data(file, classes):
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder
    from sklearn.svm import LinearSVC

    frame, labels = pd.DataFrame({"flag": [False, True] * 4}), np.array(classes * 4)
    for last in (LogisticRegression(), LinearSVC()):
        model = make_pipeline(OneHotEncoder(handle_unknown="ignore"), last).fit(frame, labels)
        for data in (file(frame.assign(label=labels).to_csv(index=False)), (frame.to_numpy(), labels)):
            assert evaluate(model, data, metrics="f1").metrics == {"f1": 1}
        with pytest.raises(DataError, match="Leave classes= out"):
            evaluate(model, data, classes=classes[::-1])
    if classes == (1, 2):
        with pytest.raises(MetricError, match="the class '1' has the number 0"):
            evaluate(model, data, metrics="sklearn.metrics:f1_score,takes=classes,pos_label=1")


def test_what_pandas_saves_beside_the_rows(file, tmp_path):
    frame = pd.DataFrame({"a": [1, 2], "b": [3, 4]}, index=pd.Index([9, 7], name="id"))
    frame.to_parquet(tmp_path / "test-00000-of-00002.parquet")
    assert evaluate(same, f"{tmp_path}/*.parquet").read("output").tolist() == [[1, 3], [2, 4]]
    assert evaluate(same, f"{tmp_path}/*.parquet", keep="id").read("id").tolist() == [9, 7]
    with pytest.raises(DataError, match="1 of the 2 shards"):
        evaluate(same, tmp_path)
    with pytest.raises(DataError, match="a sample or all of them"):
        evaluate(same, file(frame.to_json(), "d.json"))
    run = evaluate(same, frame.assign(bin=pd.cut(frame["a"], [0, 1, 2]), age=[31, None]), keep=["bin", "age"])
    assert (run.read("bin"), compare(run, run).passed) == (["(0, 1]", "(1, 2]"], True)


def test_a_pipeline_gets_texts_and_missing_values_as_it_was_fitted(file):
    from sklearn.compose import make_column_transformer
    from sklearn.feature_extraction.text import CountVectorizer
    from sklearn.impute import SimpleImputer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder

    data = file("home town,age,label\n" + "a,1,no\nb,,yes\n,3,yes\na,4,maybe\n" * 3)
    frame = pd.read_csv(data)
    columns = make_column_transformer((OneHotEncoder(), ["home town"]), (SimpleImputer(), ["age"]))
    model = make_pipeline(columns, LogisticRegression()).fit(frame[["age", "home town"]], frame["label"])
    run = evaluate(model, data, metrics="accuracy")
    np.testing.assert_allclose(run.read("output"), model.predict_proba(frame[["age", "home town"]]))
    assert run.metrics == {"accuracy": model.score(frame[["age", "home town"]], frame["label"])}
    texts = make_pipeline(CountVectorizer(), LogisticRegression()).fit(["good", "bad"], ["yes", "no"])
    assert evaluate(texts, file("text,label\nbad,no\ngood,yes\n"), metrics="accuracy").metrics == {"accuracy": 1}


def test_python_objects_in_polars_and_coordinates_in_any_case(file):
    import polars as pl

    frame = pl.DataFrame({"signal": pl.Series([np.arange(3.0), np.ones(3)], dtype=pl.Object)})
    assert evaluate(same, frame).read("output").tolist() == [[0, 1, 2], [1, 1, 1]]
    with pytest.raises(DataError, match="or a coordinate"):
        evaluate(same, file("X,Y,Z\n1,2,2\n"))
    with pytest.raises(DataError, match="one sample, or a batch"):
        evaluate(same, list(np.zeros((2, 8, 8, 3), "uint8")))


def test_no_image_is_skipped_or_misread(tmp_path):
    from PIL import Image

    pixels, exif = np.arange(6, dtype="uint8").reshape(2, 3), Image.Exif()
    exif[274] = 6
    Image.fromarray(pixels).save(tmp_path / "a.tif", exif=exif)
    for name, format in (("b.pcx", "PCX"), ("no ending", "PNG")):
        Image.fromarray(np.rot90(pixels, -1)).save(tmp_path / name, format)
    (tmp_path / "notes.txt").write_text("Three scans.\n")
    run = evaluate(lambda x: x[..., 0], tmp_path, preprocess=np.stack)
    assert run.read("output").tolist() == [np.rot90(pixels, -1).tolist()] * 3
    Image.fromarray(np.full((3, 2), 4000, "uint16")).save(tmp_path / "z.png")
    with pytest.raises(DataError, match=r"z\.png.*12 of its 16 bits"):
        evaluate(lambda images: [1] * len(images), tmp_path)
