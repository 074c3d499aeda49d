"""Convert each Keras file in a folder with TensorFlow's own converter. This runs in TensorFlow's environment."""

import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf


def main(folder):
    images, quantise = np.load(folder / "images.npy"), {"optimizations": [tf.lite.Optimize.DEFAULT]}
    calibrated = {**quantise, "representative_dataset": lambda: ([image[None]] for image in images)}
    ways = {
        "float32": {},
        "float16": {**quantise, "target_spec": tf.lite.TargetSpec(supported_types=[tf.float16])},
        "int8 weights": quantise,
        "int8": {**calibrated, "inference_input_type": tf.int8, "inference_output_type": tf.int8},
        "uint8": {**calibrated, "inference_input_type": tf.uint8, "inference_output_type": tf.uint8},
    }
    for path in folder.glob("*.keras"):
        model = keras.saving.load_model(path)
        for way in ways if "CNN" in path.stem else ["float32"]:
            converter = tf.lite.TFLiteConverter.from_keras_model(model)
            vars(converter).update(ways[way])
            (folder / f"{path.stem} {way}.tflite").write_bytes(converter.convert())


if __name__ == "__main__":
    main(Path(sys.argv[1]))
