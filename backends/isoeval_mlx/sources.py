"""Telling the names and objects that stand for a model of mlx-lm, without importing it."""

import json
from pathlib import Path

INSTALL = 'pip install "isoeval[mlx]"'
PREFIX = "mlx:"
_LARGEST_HEADER = 100_000_000


def is_name(source: str) -> bool:
    """Return whether a name is ``mlx:...``, or a folder with a config and with weights that say MLX wrote them."""
    if source.startswith(PREFIX):
        return True
    try:
        folder = Path(source).expanduser()
        if not (folder / "config.json").is_file():
            return False
        with min(folder.glob("model*.safetensors")).open("rb") as file:
            header = json.loads(file.read(min(int.from_bytes(file.read(8), "little"), _LARGEST_HEADER)))
        return bool(header["__metadata__"]["format"] == "mlx")
    except (LookupError, OSError, RuntimeError, TypeError, ValueError):  # No path, no weights, or no metadata.
        return False


def _comes_from(value: object, *modules: str) -> bool:
    return any(str(cls.__module__).startswith(modules) for cls in type(value).__mro__)


def opens(source: object) -> bool:
    if isinstance(source, str):
        return is_name(source)
    if isinstance(source, tuple):  # From mlx_lm.load, perhaps with the config.
        return len(source) in (2, 3) and _comes_from(source[0], "mlx.nn.")
    return _comes_from(source, "mlx_lm.models.", "mlx_lm.tokenizer_utils")
