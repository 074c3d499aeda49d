"""The metrics that their usual libraries compute, by name: of texts, of rankings, and the area under a ROC curve."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from isoeval.base.errors import MetricError
from isoeval.base.host import Array


@dataclass(frozen=True)
class Parts:
    """Numbers for each sample, and the function that gives the metric from their totals."""

    rows: Array
    combine: Callable[[Array], float] = lambda total: total[0] / total[1] if total[1] else float("nan")


@dataclass(frozen=True)
class LibraryMetric:
    """A metric function ``f(y_true, y_pred)``. Where it has ``parts``, intervals need no further call."""

    name: str
    parts: Callable[..., Parts] | None
    options: tuple[str, ...] = ()
    higher_is_better: bool = True
    whole: Callable[..., float] | None = None

    @property
    def __name__(self) -> str:
        return self.name

    def __call__(self, y_true: Any, y_pred: Any, **options: Any) -> float:
        if self.parts is None and self.whole is not None:
            return self.whole(y_true, y_pred, **options)
        assert self.parts is not None
        parts = self.parts(y_true, y_pred, **options)
        return float(parts.combine(parts.rows.sum(axis=0)))


def _library(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise MissingLibraryError(f'it needs {module}: pip install "isoeval[metrics]"') from None


class MissingLibraryError(MetricError, TypeError):
    """As a ``TypeError``, it stops a run on its first batch."""


def _texts(labels: Any, outputs: Any) -> list[tuple[list[str], str]]:
    """Return each sample's references and its text."""
    if not all(isinstance(text, str) for text in outputs):
        raise TypeError("it compares texts, and the output is none. Decode it in postprocess=")
    pairs = [(own if isinstance(own, list) else [str(own)], text) for own, text in zip(labels, outputs, strict=True)]
    if isinstance(labels, np.ndarray) and (labels.ndim > 1 or labels.dtype.kind != "i"):
        raise TypeError("it compares texts, and the labels are numbers. Give the texts as labels")
    if not all(references for references, _ in pairs):
        raise ValueError("a sample has no reference")
    return pairs


def _edits(process: str) -> Callable[..., Parts]:
    def parts(labels: Any, outputs: Any) -> Parts:
        if any(len(references) > 1 for references, _ in _texts(labels, outputs)):
            raise TypeError("it takes one reference for each sample")
        found = [getattr(_library("jiwer"), process)(own[0], text) for own, text in _texts(labels, outputs)]
        rows = [(f.substitutions + f.deletions + f.insertions, f.hits + f.substitutions + f.deletions) for f in found]
        return Parts(np.array(rows, float))

    return parts


def _sacrebleu(kind: str) -> Callable[..., Parts]:
    def parts(labels: Any, outputs: Any, **options: Any) -> Parts:
        if options.get("tokenize", "13a") not in ("13a", "intl", "zh", "char", "none"):  # Others download a model.
            raise TypeError("tokenize must be 13a, intl, zh, char or none")
        scorer, pairs = getattr(_library("sacrebleu"), kind)(**options), _texts(labels, outputs)
        most = max(len(references) for references, _ in pairs)
        streams = [[own[n] if n < len(own) else None for own, _ in pairs] for n in range(most)]
        # No public method gives each sentence's counts. These two are the halves of corpus_score.
        rows = np.array(scorer._extract_corpus_statistics([text for _, text in pairs], streams), np.int64)
        return Parts(rows, lambda total: scorer._compute_score_from_stats(total.tolist()).score)

    return parts


def _rouge(labels: Any, outputs: Any, kind: str = "rougeL", use_stemmer: bool = False) -> Parts:
    if kind not in ("rougeL", "rougeLsum", *(f"rouge{n}" for n in range(1, 10))):
        raise TypeError("kind must be rougeL, rougeLsum, or rouge1 to rouge9")
    scorer = _library("rouge_score.rouge_scorer").RougeScorer([kind], use_stemmer=use_stemmer)
    return Parts(np.array([(scorer.score_multi(own, text)[kind].fmeasure, 1) for own, text in _texts(labels, outputs)]))


def _ranked(labels: Any, outputs: Any) -> list[tuple[Array, Array]]:
    """Return each query's relevances and scores. A single label is the position of the one relevant item."""
    pairs = []
    for label, scores in zip(map(np.asarray, labels), map(np.asarray, outputs), strict=True):
        if scores.ndim == 1 and label.ndim == 0 and label.dtype.kind in "iuf" and label in range(len(scores)):
            label = np.arange(len(scores)) == label
        if scores.ndim != 1 or label.shape != scores.shape:
            raise TypeError(
                "a sample is a query: a score for each item, and their relevances or the right one's number"
            )
        pairs.append((label.astype(float), scores.astype(float)))
    return pairs


def _ndcg(labels: Any, outputs: Any, k: int | None = None) -> Parts:
    score = _library("sklearn.metrics").ndcg_score
    return Parts(np.array([(score([own], [scores], k=k), 1) for own, scores in _ranked(labels, outputs)], float))


def _mrr(labels: Any, outputs: Any, k: int | None = None) -> Parts:
    rows = []
    for relevance, scores in _ranked(labels, outputs):
        # A tie counts against the relevant item, so that constant scores earn nothing.
        rank = 1 + np.sum(scores[relevance <= 0] >= scores[relevance > 0].max(initial=-np.inf))
        is_found = (relevance > 0).any() and rank <= (k or rank)
        rows.append((np.nan if np.isnan(scores).any() else is_found / rank, 1))
    return Parts(np.array(rows, float))


def _auc(labels: Any, outputs: Any, average: str = "macro", multi_class: str = "ovr") -> float:
    # No sigmoid: it would round large logits to ties.
    scores = np.asarray(outputs, np.float64)
    if np.isnan(scores).any():
        return float("nan")
    if np.ndim(labels) == 1 and scores.shape[1:] == (2,):
        scores = scores[:, 1] - scores[:, 0]
    elif np.ndim(labels) == 1 and scores.ndim == 2:
        are_probabilities = scores.min() >= 0 and np.allclose(scores.sum(axis=1), 1, atol=0.02)
        scores = scores if are_probabilities else np.exp(scores - scores.max(axis=1, keepdims=True))
        scores = scores / scores.sum(axis=1, keepdims=True)
    return float(_library("sklearn.metrics").roc_auc_score(labels, scores, average=average, multi_class=multi_class))


LIBRARY_METRICS = {
    metric.name: metric
    for metric in (
        LibraryMetric("wer", _edits("process_words"), higher_is_better=False),
        LibraryMetric("cer", _edits("process_characters"), higher_is_better=False),
        LibraryMetric("bleu", _sacrebleu("BLEU"), ("tokenize", "lowercase")),
        LibraryMetric("chrf", _sacrebleu("CHRF"), ("word_order", "lowercase")),
        LibraryMetric("rouge", _rouge, ("kind", "use_stemmer")),
        LibraryMetric("ndcg", _ndcg, ("k",)),
        LibraryMetric("mrr", _mrr, ("k",)),
        LibraryMetric("auc", None, ("average", "multi_class"), whole=_auc),
    )
}
