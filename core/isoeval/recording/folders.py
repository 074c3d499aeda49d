"""Writing and reading a recording's folder. docs/recordings.md specifies the format."""

from __future__ import annotations

import dataclasses
import os
import zipfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal, TypedDict

import msgspec
import numpy as np
import xxhash

from isoeval.base.closeness import coarsest
from isoeval.base.errors import DataError, RunError, UnsupportedError, is_system_failure
from isoeval.base.host import CARRIERS, Array, dtype_name, host_dtype
from isoeval.base.paths import is_url
from isoeval.base.redacting import redacted
from isoeval.base.trees import named_leaves
from isoeval.base.version import __version__
from isoeval.data.schema import Step
from isoeval.plugin_api import Layer, Operation, TensorSpec, Weight
from isoeval.recording.graphs import GIVEN, Graph, Node
from isoeval.recording.settings import settings_of
from isoeval.store.documents import parse, seal, unseal
from isoeval.store.files import Folder, check_no_file, open_folder, unreadable, writing
from isoeval.store.manifest import names_in
from isoeval.store.npz import READ_ERRORS, NpzArchive, list_members
from isoeval.store.ranges import Bytes, BytesFile
from isoeval.tensors.fingerprint import fingerprint
from isoeval.tensors.leaves import host_array

VERSION = 1
MAX_BYTES = 4 * 1024**3
_MAX_SAMPLES = 2**24
_MAX_DOCUMENT_BYTES = 256 * 1024**2
_DOCUMENT, _VALUES, _WEIGHTS = "recording.json", "values.npz", "weights.npz"
_CLAIM = "claim"


class _Array(TypedDict):
    array: str
    dtype: str
    shape: list[int]


class _Weight(_Array):
    name: str
    transposed: bool
    fingerprint: str


class _Node(TypedDict):
    operation: Operation
    inputs: list[int]
    values: _Array | None
    depends: bool
    rearranges: bool


class _Layer(TypedDict):
    path: str
    kind: str
    operation: str
    alias: str | None
    settings: dict[str, Any]
    weights: dict[str, _Weight]


class _Document(TypedDict):
    parameters: list[str]
    samples: int
    args: list[Any]
    kwargs: dict[Literal["dict"], dict[str, Any]]
    mask: _Array | None
    result: dict[str, Any]
    outputs: dict[str, int]
    nodes: list[_Node]
    layers: list[_Layer]


def is_recording(source: Any) -> bool:
    """Return whether a value is the path of a recording, finished or not."""
    if not isinstance(source, (str, os.PathLike)):
        return False
    if is_url(source):
        return not {_DOCUMENT, _VALUES}.isdisjoint(names_in(open_folder(source, "A recording")))
    within = (os.path.isfile(os.path.join(source, name)) for name in (_DOCUMENT, _VALUES))
    return os.path.basename(source) == _DOCUMENT or any(within)


def save(
    folder: Folder,
    about: Mapping[str, Any],
    step: Step,
    mask: Array | None,
    result: Any,
    graph: Graph,
    layers: Sequence[Layer],
    with_weights: bool,
) -> None:
    """Write a recording. Its metadata document is written last, so its presence marks the recording as complete."""
    with claimed(folder):
        with _archive(folder, _VALUES) as values:
            document = {
                "version": VERSION,
                "isoeval": __version__,
                **redacted(dict(about)),
                "samples": len(step.indices),
                "args": _encoded(list(step.args), values),
                "kwargs": _encoded(step.kwargs, values),
                "mask": _encoded(mask, values),
                "result": {name: _encoded(leaf, values) for name, leaf in _storable(result)},
                "outputs": graph.outputs,
                "nodes": [_node_entry(node, values) for node in graph.nodes],
            }
        with _archive(folder, _WEIGHTS if with_weights else None) as weights:
            document["layers"] = [_layer_entry(layer, weights) for layer in layers]
        digests = {name: _digest_of(folder.view(name)) for name in (_VALUES, _WEIGHTS)[: 1 + with_weights]}
        folder.put(_DOCUMENT, seal({**document, "has_weights": with_weights, "archives": digests}))


def check_empty(folder: Folder, but: Collection[str] = ()) -> None:
    """Raise unless a folder is new or empty."""
    check_no_file(folder)
    with writing(folder):
        if set(folder.files.names()).difference(but):
            raise RunError(f"{str(folder)!r} exists already. Give a new or empty folder.")


@contextmanager
def claimed(folder: Folder) -> Iterator[None]:
    """Have an empty folder to oneself. Of several writers that come at once, all but one are refused."""
    with writing(folder):
        if not folder.files.put_if_absent(_CLAIM, b""):
            raise RunError(f"Another process is writing to {str(folder)!r}, or was. Give a new or empty folder.")
    try:
        check_empty(folder, but=[_CLAIM])
        yield
    finally:
        with writing(folder):
            folder.files.delete(_CLAIM)


class Recording:
    """An open recording. The values of its operations are read when they are first needed."""

    sizes = module = None

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.folder = open_folder(os.path.dirname(path) or "." if Path(path).name == _DOCUMENT else path, "A recording")
        self._verified: set[str] = set()
        with self._reading(_DOCUMENT) as data:
            if len(data) > _MAX_DOCUMENT_BYTES:
                raise ValueError(f"it is larger than {_MAX_DOCUMENT_BYTES // 1024**2} MiB")
            document = parse(data[:])
            if document["version"] != VERSION:
                raise RunError(
                    f"{str(self.folder)!r} is a recording of version {document['version']!r}, and this isoeval reads "
                    f"version {VERSION}. Upgrade isoeval."
                )
            self._document = document = unseal(document)
            msgspec.convert(document, _Document)
            self.inputs = tuple(map(TensorSpec, document["parameters"]))
            self.has_weights, self.shows_operations = document["has_weights"], document["shows_operations"]
            self._holders: dict[str, object] = {}
            self.fingerprints = {
                (layer["path"], role): (weight["dtype"], weight["fingerprint"])
                for layer in document["layers"]
                for role, weight in layer["weights"].items()
            }
            self.layers = [self._layer(entry) for entry in self._document["layers"]]

    @cached_property
    def batch(self) -> tuple[Step, Array | None]:
        """The batch that was run, and its padding mask."""
        with self._values() as arrays:
            args, kwargs, mask = (_decoded(self._document[key], arrays) for key in ("args", "kwargs", "mask"))
            count = self._document["samples"]
            if not 0 < count <= _MAX_SAMPLES or (mask is not None and (mask.ndim < 2 or len(mask) != count)):
                raise ValueError("its number of samples does not fit")
            rows = np.arange(count)
        return Step(None, rows, rows, tuple(args), kwargs, {}), mask

    @property
    def precision(self) -> str:
        """The lowest precision of the values that depend on the inputs."""
        nodes = self._document["nodes"]
        return coarsest(*(node["values"]["dtype"] for node in nodes if node["depends"] and node["values"]))

    def result(self, *_: Any) -> dict[str, Any]:
        with self._values() as arrays:
            return {name: _decoded(entry, arrays) for name, entry in self._document["result"].items()}

    def graph(self, *_: Any) -> Graph:
        with self._values() as arrays:
            nodes: list[Node] = []
            for entry in self._document["nodes"]:
                operation, inputs = Operation(**entry["operation"]), tuple(entry["inputs"])
                if not all(0 <= number < len(nodes) for number in inputs):
                    raise ValueError("a node is made from a later one")
                values = _decoded(entry["values"], arrays)
                if (entry["rearranges"] and not inputs) or (values is not None and not (values.ndim and values.size)):
                    raise ValueError("a node has no values, or nothing to rearrange")
                given = GIVEN if operation == GIVEN else operation
                nodes.append(Node(given, inputs, values, entry["depends"], entry["rearranges"]))
            if not all(0 <= number < len(nodes) for number in self._document["outputs"].values()):
                raise ValueError("an output is no node")
            return Graph(nodes, dict(self._document["outputs"]))

    def _layer(self, entry: Mapping[str, Any]) -> Layer:
        def weight(own: Mapping[str, Any]) -> Weight:
            # An empty array stands for the tensor: it has its dtype, and tied weights share it.
            holder = self._holders.setdefault(own["array"], np.empty(0, host_dtype(own["dtype"])))
            read = partial(self._weight, own)
            return Weight(own["name"], holder, tuple(own["shape"]), read, _refuse, transposed=own["transposed"])

        weights = {role: weight(own) for role, own in entry["weights"].items()}
        settings = {name: _as_tuples(value) for name, value in entry["settings"].items()}
        return Layer(
            entry["path"],
            entry["kind"],
            weights,
            None,
            entry["operation"],
            settings,
            entry["alias"],
            entry["quantised"],
        )

    def _weight(self, entry: Mapping[str, Any]) -> Array:
        if not self.has_weights:
            raise UnsupportedError(f"{str(self.folder)!r} holds no weights. Record it with weights=True, or --weights.")
        with self._reading(_WEIGHTS) as data, np.load(BytesFile(data), allow_pickle=False) as arrays:
            return _Arrays(arrays).read(entry)

    @contextmanager
    def _values(self) -> Iterator[_Arrays]:
        with self._reading(_VALUES) as data:
            members = list_members(data).values()
            if sum(np.prod(m.shape, dtype=float) * m.dtype.itemsize for m in members) > 2 * MAX_BYTES:
                raise ValueError("it holds more than a recording can")
            with np.load(BytesFile(data), allow_pickle=False) as arrays:
                yield _Arrays(arrays)

    @contextmanager
    def _reading(self, name: str) -> Iterator[Any]:
        try:
            data = self.folder.view(name)
            if name != _DOCUMENT and name not in self._verified:
                if _digest_of(data) != self._document["archives"][name]:
                    raise ValueError("it belongs to another recording")
                self._verified.add(name)
            yield data
        except (*READ_ERRORS, UnsupportedError) as problem:
            if is_system_failure(problem):
                raise unreadable(self.folder / name, problem) from None
            state = "missing" if isinstance(problem, FileNotFoundError) else f"damaged ({problem})"
            raise RunError(f"{self.folder / name!r} is {state}. Copy the whole folder, or record again.") from None


class _Arrays:
    """Reads each array only once, since several nodes may share it in different shapes."""

    def __init__(self, archive: Any) -> None:
        self._archive, self._read = archive, dict[str, Array]()

    def read(self, entry: Mapping[str, Any]) -> Array:
        if (name := entry["array"]) not in self._read:
            self._read[name] = self._archive[name]
        return self._read[name].view(host_dtype(entry["dtype"])).reshape(entry["shape"])


class _Archive:
    """Writes each distinct array once to an .npz file, if one is given."""

    def __init__(self, archive: NpzArchive | None) -> None:
        self._archive, self._names = archive, dict[Any, tuple[str, Any]]()

    def entry(self, array: Array, owner: Any, part: int | None = None) -> dict[str, Any]:
        dtype, key = dtype_name(array.dtype), (id(owner), part)
        if key not in self._names:
            self._names[key] = str(len(self._names)), owner
            if self._archive is not None:
                stored = np.ascontiguousarray(array, host_dtype(dtype)).view(CARRIERS.get(dtype, dtype))
                self._archive.add(self._names[key][0], stored.dtype, stored.shape, [stored])
        return {"array": self._names[key][0], "dtype": dtype, "shape": list(array.shape)}


@contextmanager
def _archive(folder: Folder, name: str | None) -> Iterator[_Archive]:
    if name is None:
        yield _Archive(None)
        return
    with writing(folder / name), folder.files.put(name) as file:
        yield _Archive(archive := NpzArchive(file))
        archive.finish()


def _digest_of(data: Bytes) -> str:
    with zipfile.ZipFile(BytesFile(data)) as archive:
        return xxhash.xxh3_64_hexdigest(",".join(str(member.CRC) for member in archive.infolist()).encode())


def _node_entry(node: Node, archive: _Archive) -> dict[str, Any]:
    values = node.values
    return {
        "operation": {name: redacted(value) for name, value in dataclasses.asdict(node.operation).items() if value},
        "inputs": node.inputs,
        "values": None if values is None else archive.entry(values, values if values.base is None else values.base),
        "depends": node.depends,
        "rearranges": node.rearranges,
    }


def _layer_entry(layer: Layer, archive: _Archive) -> dict[str, Any]:
    weights = {}
    for role, weight in layer.weights.items():
        with suppress(UnsupportedError):
            array = weight.read()
            # One tensor may be tied to layers that lay it out differently.
            entry = archive.entry(array, weight.holder, hash((weight.part, digest := fingerprint(array))))
            weights[role] = {**entry, "name": weight.name, "transposed": weight.transposed, "fingerprint": digest}
    return {
        **{name: getattr(layer, name) for name in ("path", "kind", "operation", "alias")},
        "quantised": layer.quantised or len(weights) < len(layer.weights),
        "settings": {name: value for name, value in settings_of(layer).items() if _is_plain(value)},
        "weights": weights,
    }


def _encoded(value: Any, archive: _Archive) -> Any:
    if isinstance(value, np.ndarray) and value.dtype.kind in "OU":
        return {"text": _encoded(value.tolist(), archive)}
    if (array := host_array(value)) is not None:
        return archive.entry(array, array)
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {"dict": {key: _encoded(item, archive) for key, item in value.items()}}
    if isinstance(value, (list, tuple)):
        return [_encoded(item, archive) for item in value]
    if not _is_plain(value):
        raise DataError(f"A recording cannot hold an input of type {type(value).__qualname__}. Give tensors or text.")
    return value


def _decoded(entry: Any, arrays: _Arrays) -> Any:
    if isinstance(entry, list):
        return [_decoded(item, arrays) for item in entry]
    if not isinstance(entry, dict):
        return entry
    if "dict" in entry:
        return {key: _decoded(item, arrays) for key, item in dict(entry["dict"]).items()}
    if "text" in entry:
        return np.array(entry["text"], object)
    return arrays.read(msgspec.convert(entry, _Array))


def _storable(result: Any) -> Iterator[tuple[str, Any]]:
    """Drop the objects that cannot be stored, such as a KV cache."""
    for name, leaf in named_leaves(result).items():
        with suppress(UnsupportedError):
            if _is_plain(leaf) or host_array(leaf) is not None:
                yield name, leaf


def _is_plain(value: Any) -> bool:
    if isinstance(value, (list, tuple)):
        return all(map(_is_plain, value))
    return value is None or type(value) in (bool, int, float, str)


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value


def _refuse(array: Array) -> None:
    raise UnsupportedError("A recording's weights cannot be changed. Copy from it, into a module.")
