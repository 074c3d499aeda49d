"""Keras models as TensorFlow converts them for LiteRT, and faults to plant in those files."""

import functools
import os
import subprocess
import tempfile
from pathlib import Path

import keras
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from keras import layers

from isoeval_litert.files import operator_of, packed, unpacked
from tests.support import ROOT

SCRATCH = tempfile.TemporaryDirectory(prefix="isoeval-litert-")
IMAGES = np.random.default_rng(0).normal(size=(16, 16, 16, 3)).astype("float32")
TOKENS = np.random.default_rng(0).integers(50, size=(6, 7), dtype="int32")
PAIRS = dict(zip("za", np.random.default_rng(0).normal(size=(2, 5, 3)).astype("float32"), strict=True))


def cnn():
    image = keras.Input((16, 16, 3), name="image")
    x = layers.Conv2D(16, 3, padding="same", name="stem")(image)
    x = layers.ReLU(name="relu")(layers.BatchNormalization(name="norm")(x))
    x = layers.MaxPool2D(name="pool")(x)
    y = layers.Conv2D(16, 3, padding="same", activation="relu", name="inner")(x)
    y = layers.DepthwiseConv2D(3, padding="same", name="depthwise")(y)
    x = layers.Conv2D(24, 3, 2, activation="relu", name="down")(layers.Add(name="sum")([x, y]))
    x = layers.Dropout(0.5)(layers.Flatten()(x))
    return keras.Model(image, layers.Softmax(name="softmax")(layers.Dense(10, name="head")(x)))


def cnn_with_an_outlier():
    """Return a model whose one large activation leaves the others of that tensor only a few of the 256 steps."""
    model = with_seeded_weights(cnn)
    down, head = model.get_layer("down"), model.get_layer("head")
    down.bias.assign(np.concatenate([[200], np.array(down.bias)[1:]]))
    head.kernel.assign(np.array(head.kernel) * (np.arange(head.kernel.shape[0]) % 24 > 0)[:, None])
    return model


def transformer():
    tokens = keras.Input((7,), dtype="int32", name="tokens")
    x = layers.Embedding(50, 16)(tokens)
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 8)(x, x))
    return keras.Model(tokens, layers.Dense(3)(layers.Dense(24, activation="gelu")(x)))


def lstm():
    tokens = keras.Input((7,), batch_size=2, dtype="int32", name="tokens")
    return keras.Model(tokens, layers.LSTM(6)(layers.Embedding(50, 4)(tokens)))


def two_inputs():
    z, a = (keras.Input((3,), name=name) for name in "za")
    return keras.Model([z, a], [z - number * a for number in range(1, 13)])


def heads():
    image = keras.Input((16, 16, 3), name="image")
    x = layers.Conv1D(8, 3, padding="causal", name="causal")(layers.Reshape((64, 12))(image))
    ends = (layers.Dense(4, activation="tanh", name=name) for name in "abc")
    return keras.Model(image, [end(x) for end in ends])


def with_seeded_weights(build):
    model, random = build(), np.random.default_rng(0)
    for weight in model.weights:
        spread = np.prod(weight.shape[:-1]) ** -0.5 if weight.name == "kernel" else 0.2
        if "float" in weight.dtype:
            weight.assign(random.normal(weight.name in ("gamma", "moving_variance"), spread, weight.shape))
    return model


@functools.cache
def originals():
    """Return the models by name, after converting them all in one process of TensorFlow."""
    builders = {"CNN": cnn, "transformer": transformer, "LSTM": lstm, "two inputs": two_inputs}
    builders["CNN with heads"] = heads
    models = {name: with_seeded_weights(build) for name, build in builders.items()}
    models["CNN with an outlier"] = cnn_with_an_outlier()
    for name, model in models.items():
        model.save(Path(SCRATCH.name, f"{name}.keras"))
    np.save(Path(SCRATCH.name, "images.npy"), IMAGES)
    command = [
        ROOT / ".venv-tensorflow/bin/python",
        Path(__file__).with_name("convert_with_tensorflow.py"),
        SCRATCH.name,
    ]
    done = subprocess.run(command, env={**os.environ, "KERAS_BACKEND": "tensorflow"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return models


def file_of(name, way="float32"):
    originals()
    return Path(SCRATCH.name, f"{name} {way}.tflite")


def saved(model):
    path = Path(tempfile.mkdtemp(dir=SCRATCH.name), "model.tflite")
    path.write_bytes(packed(model))
    return path


def sides(kind, place, edit, way="float32"):
    """Return the CNN, its file with one of the nodes of a kind edited, and the data."""
    model = unpacked(file_of("CNN", way).read_bytes())
    edit(model, [node for node in model.subgraphs[0].operators if operator_of(model, node) == kind][place])
    return originals()["CNN"], saved(model), IMAGES


def with_options(**options):
    return lambda model, node: vars(node.builtinOptions).update(options)


def with_input(place, change):
    def edit(model, node):
        tensor = model.subgraphs[0].tensors[node.inputs[place]]
        buffer = model.buffers[tensor.buffer]
        buffer.data = np.frombuffer(change(buffer.data.view("float32").reshape(tensor.shape)).tobytes(), "uint8")

    return edit


def average_pooling(model, node):
    code = schema.BuiltinOperator.AVERAGE_POOL_2D
    model.operatorCodes.append(schema.OperatorCodeT(deprecatedBuiltinCode=code, builtinCode=code))
    node.opcodeIndex = len(model.operatorCodes) - 1


# The fault, the node's kind, which of those, the edit, and the layer to name.
FAULTS = [
    ("average for max pooling", "MAX_POOL_2D", 0, average_pooling, "pool"),
    ("no fused ReLU", "CONV_2D", 1, with_options(fusedActivationFunction=0), "inner"),
    ("a kernel's height and width swapped", "CONV_2D", 2, with_input(1, lambda kernel: kernel.swapaxes(1, 2)), "down"),
    ("a dilation of 2", "DEPTHWISE_CONV_2D", 0, with_options(dilationWFactor=2, dilationHFactor=2), "depthwise"),
    ("a bias lost", "FULLY_CONNECTED", 0, with_input(2, np.zeros_like), "head"),
    ("a softmax's beta of 1.01", "SOFTMAX", 0, with_options(beta=1.01), "softmax"),
    ("a folded kernel times 1.01", "CONV_2D", 0, with_input(1, lambda kernel: kernel * np.float32(1.01)), "stem"),
]
CASES = [("Keras CNN", fault, functools.partial(sides, *where), layer) for fault, *where, layer in FAULTS]
