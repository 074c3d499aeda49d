"""Port the CNN to MegEngine, dump it as model.mge, and compare that with the original's run.

python examples/digits/export_megengine.py FOLDER     on Python 3.10, with the FOLDER that export.py has filled
"""

import sys
from pathlib import Path

import megengine
import numpy as np
from megengine import module as nn

import isoeval


class Flatten(nn.Module):
    def forward(self, x: megengine.Tensor) -> megengine.Tensor:
        return megengine.functional.flatten(x, 1)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    features = nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2), Flatten()
    net = nn.Sequential(*features, nn.Linear(256, 64), nn.ReLU(), nn.Dropout(0.2), nn.Linear(64, 10))
    with np.load(folder / "weights.npz") as weights:
        net.load_state_dict({name: weights[name].reshape(own.shape) for name, own in net.state_dict().items()})
    net.eval()
    traced = megengine.jit.trace(lambda image: net(image), symbolic=True, capture_as_const=True)
    traced(megengine.Tensor(np.zeros((16, 1, 8, 8), "float32")))
    traced.dump(str(folder / "model.mge"), arg_names=["image"], output_names=["logits"])
    data = folder / "digits.npz"
    print(isoeval.assert_same(folder / "reference", folder / "model.mge", data=data, metrics="accuracy"))
