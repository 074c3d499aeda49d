"""Finding a checkpoint at one revision, and loading its parts."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import huggingface_hub
import transformers

from isoeval.plugin_api import ModelError

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "vocab.txt", "vocab.json", "tokenizer.model")


class Checkpoint:
    """A folder, or ``hf:NAME`` with an optional ``@REVISION``.

    Attributes:
        commit: For a Hub name, the commit that its revision stands for. Every file comes from that one.
    """

    def __init__(self, name: str, options: Mapping[str, Any]) -> None:
        self.name, self._options = name, dict(options)
        self._trusts = self._options.pop("trust_remote_code", False) is True
        self._shared = {
            key: self._options.pop(key) for key in ("token", "cache_dir", "local_files_only") if key in options
        }
        self.commit: str | None = None
        if name.startswith("hf:"):
            self.location, _, revision = name.removeprefix("hf:").partition("@")
            self._shared["revision"] = self._options.pop("revision", revision or None)
            with self._explained():
                config = huggingface_hub.hf_hub_download(self.location, "config.json", **self._shared)
            self.commit = self._shared["revision"] = Path(config).parent.name
        else:
            self.location = str(Path(name).expanduser())

    def read_json(self, file: str) -> Any:
        """Return the content of one of its files, or None if there is none."""
        with self._explained():
            return None if (path := self._file(file)) is None else json.loads(path.read_text("utf-8-sig"))

    def model(self, **defaults: Any) -> Any:
        """Return the model of the class that the checkpoint was saved from, with every weight from the checkpoint."""
        options = {**defaults, **self._options}
        config = self._loaded(transformers.AutoConfig)
        saved = (config.architectures or ["AutoModel"])[0]
        remote = [auto for auto, target in getattr(config, "auto_map", {}).items() if target.endswith(f".{saved}")]
        name = options.pop(
            "auto_class", remote[0] if remote and (self._trusts or not hasattr(transformers, saved)) else saved
        )
        if not hasattr(getattr(transformers, str(name), None), "from_pretrained"):
            raise ModelError(
                f"transformers {transformers.__version__} has no class {name!r} for {self.name!r}. Upgrade it, or name "
                "another with the option auto_class, such as AutoModel."
            )
        model, report = self._loaded(getattr(transformers, name), output_loading_info=True, **options)
        missing = sorted(report["missing_keys"])
        if missing and all(key.startswith("pooler.") for key in missing):
            model.pooler = None
        elif missing:
            raise ModelError(
                f"{self.name!r} lacks {len(missing)} weights of a {type(model).__name__}, such as {missing[0]}, which "
                "would be random. Give a checkpoint that was trained for this task, or the option auto_class."
            )
        return model.eval()

    def tokenizer(self) -> Any:
        """Return its tokenizer, or None. Without these files, transformers would make one with no vocabulary."""
        with self._explained():
            has_files = any(map(self._file, _TOKENIZER_FILES))
        return self._loaded(transformers.AutoTokenizer) if has_files else None

    def image_processor(self) -> Any:
        return self._loaded(transformers.AutoImageProcessor)

    def _file(self, file: str) -> Path | None:
        if self.commit is None:
            return path if (path := Path(self.location, file)).is_file() else None
        try:
            return Path(huggingface_hub.hf_hub_download(self.location, file, **self._shared))
        except huggingface_hub.errors.EntryNotFoundError:
            return None

    def _loaded(self, kind: Any, **options: Any) -> Any:
        with self._explained():
            return kind.from_pretrained(self.location, trust_remote_code=self._trusts, **self._shared, **options)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except MemoryError:
            raise
        except Exception as error:  # The Hub, safetensors and tokenizers each have their own.
            if "trust_remote_code" in str(error) and not self._trusts:
                raise ModelError(
                    f"{self.name!r} brings code of its own, which is not run unasked. If you trust it, give "
                    "load_model(name, options={'trust_remote_code': True}) as the model, or to isoeval run "
                    "--option trust_remote_code=true."
                ) from None
            reason = " ".join(str(error).split())[:400]
            raise ModelError(
                f"{self.name!r} cannot be loaded ({type(error).__name__}: {reason}). Check the name, the revision and "
                "the options; a private model needs HF_TOKEN."
            ) from None
