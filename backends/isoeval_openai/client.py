"""Requests to one model of one server: side by side, with timeouts and retries. No message shows the key."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from typing import Any, TypeVar
from urllib.parse import unquote, urlsplit

import httpx

from isoeval.plugin_api import ModelError, checked_options

KEY = "OPENAI_API_KEY"
OPTIONS = {"model": None, "timeout": 300.0, "retries": 5, "concurrency": 8}
_RETRIED = (408, 429, 502, 503, 504)
_LONGEST_WAIT = 120

_T = TypeVar("_T")
_R = TypeVar("_R")


class RefusedError(ModelError):
    """The server has understood a request, and refused it."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class Client:
    """A server, given by its URL, with or without ``/v1``, and with ``#MODEL`` if it serves several.

    Attributes:
        model: The model's entry in the server's list.
    """

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self._options = {**OPTIONS, **checked_options(options, OPTIONS, "A server")}
        for name, least in (("timeout", 1e-3), ("retries", 0), ("concurrency", 1)):
            if not isinstance(value := self._options[name], (int, float)) or not least <= value <= 1e6:
                raise ModelError(f"The option {name} must be a number of at least {least:g}, not {value!r}.")
        try:
            parts = urlsplit(url)
            if "@" in url.partition("#")[0] or parts.query or not parts.hostname or parts.port == 0:
                raise ValueError
        except ValueError:
            raise ModelError(
                f"Give a server's URL as http://HOST:PORT, with no password or query. A key goes into {KEY}."
            ) from None
        self.url = f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/').removesuffix('/v1')}"
        self._key = os.environ.get(KEY, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise ModelError(f"{KEY} has a character that no key has. Set it again.")
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        timeout = httpx.Timeout(self._options["timeout"], connect=min(self._options["timeout"], 10))
        self._http, self._stopped = httpx.Client(headers=headers, timeout=timeout), threading.Event()
        self._has_answered = False
        self.model = self._chosen(self._options["model"] or unquote(parts.fragment))

    def request(self, path: str, body: Mapping[str, Any] | None = None) -> Any:
        """Return the JSON of a GET, or with a body of a POST that names the model."""
        sent = None if body is None else {"model": self.model["id"], **body}
        for attempt in range(int(self._options["retries"]) + 1):
            wait = min(2.0**attempt / 2, 30)
            try:
                response = self._http.request("GET" if body is None else "POST", self.url + path, json=sent)
            except httpx.TransportError as error:
                problem = f"does not answer ({type(error).__name__}). Check that it runs and is not overloaded"
                if not self._has_answered:  # A wrong address, and not a server that is starting again.
                    break
            else:
                self._has_answered = True
                if response.is_success:
                    with self.reading(path):
                        return response.json()
                text = response.text.replace(self._key, "***") if self._key else response.text
                problem = f"answered {path} with {response.status_code}: {' '.join(text.split())[:300]}"
                if response.status_code not in _RETRIED:
                    fix = f". Put its key into {KEY}" if response.status_code in (401, 403) else ""
                    raise RefusedError(f"The server {self.url} {problem}{fix}.", response.status_code)
                if (wait := _retry_after(response, wait)) > _LONGEST_WAIT:
                    problem += f". It asks to wait {wait:.0f} s, so try again then"
                    break
            if attempt == self._options["retries"] or self._stopped.wait(wait):
                break
        raise ModelError(f"The server {self.url} {problem}.")

    def map(self, function: Callable[[_T], _R], items: Iterable[_T]) -> list[_R]:
        """Return a function's results in order, from several requests at once. An error ends all retries."""
        with ThreadPoolExecutor(int(self._options["concurrency"]), "isoeval-server") as pool:
            self._stopped.clear()
            try:
                return list(pool.map(function, items))
            except BaseException:
                self._stopped.set()
                raise

    @contextmanager
    def reading(self, path: str) -> Iterator[None]:
        """Turn the errors of reading an answer that has another form into one that says so."""
        try:
            yield
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise ModelError(
                f"The server {self.url} answered {path} in a form that is not known ({type(error).__name__}). "
                "Give the URL of llama-server, vLLM or SGLang."
            ) from None

    def close(self) -> None:
        self._http.close()

    def _chosen(self, name: str) -> dict[str, Any]:
        with self.reading("/v1/models"):
            models = {str(model["id"]): dict(model) for model in self.request("/v1/models")["data"]}
        if name in models or (not name and len(models) == 1):
            return models[name or next(iter(models))]
        raise ModelError(
            f"The server {self.url} has the models {sorted(models)[:10]}. Name one, as in {self.url}#NAME."
        )


def _retry_after(response: httpx.Response, default: float) -> float:
    """Return the seconds that a server asks to wait, which it gives as a number or a date."""
    text = response.headers.get("Retry-After", "")
    for parse in (float, lambda date: parsedate_to_datetime(date).timestamp() - time.time()):
        with suppress(ValueError):
            return max(0.0, float(parse(text)))
    return default
