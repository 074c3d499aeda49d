"""Running models on chosen batches, in step with each other, to get the rows that an evaluation would store."""

from __future__ import annotations

import dataclasses
import itertools
import math
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

from isoeval.base.closeness import PRECISIONS
from isoeval.base.columns import Field
from isoeval.base.errors import IsoevalWarning
from isoeval.data.padding import DEFAULT_MASK, with_masks
from isoeval.data.schema import Schema, Step
from isoeval.data.steps import copy_of
from isoeval.evaluation.forward import EXTRAS, Forward
from isoeval.evaluation.job import Evaluation
from isoeval.evaluation.run import Run
from isoeval.metrics.states import Scorers
from isoeval.models.callees import Callee
from isoeval.models.live import LiveCallee
from isoeval.models.loaded import LoadedModel
from isoeval.models.modes import watching_modules
from isoeval.models.routing import Routes
from isoeval.ranks.finding import find_group
from isoeval.ranks.group import TIMEOUT
from isoeval.store.manifest import Manifest
from isoeval.store.writer import MemoryWriter

# Of each model's outputs. The rest goes to a temporary folder.
_IN_MEMORY_BYTES = 64 * 1024**2


@dataclass(frozen=True)
class Rerun:
    """A model with batches to run it on.

    Attributes:
        outputs: The fields of an earlier run, so that the new ones get the same names.
        provenance: What the new run is to state of itself.
    """

    job: Evaluation
    schema: Schema
    steps: Iterable[Step]
    outputs: Mapping[str, Field] = field(default_factory=dict)
    provenance: Mapping[str, Any] = field(default_factory=dict)

    def on(self, steps: Iterable[Step]) -> Rerun:
        return dataclasses.replace(self, steps=steps)

    def of(self, callee: Callee) -> Rerun:
        """Return the same batches with another form of the model, which has no callbacks and is not compiled."""
        job = dataclasses.replace(self.job, model=LoadedModel(self.job.model.name, callee))
        return dataclasses.replace(self, job=job)

    def run(self) -> Run:
        return run_together([self])[0]


def masked(steps: Iterator[Step], job: Evaluation) -> Iterator[Step]:
    """The stage that adds the padding mask that a job names."""
    return with_masks(steps, job.mask or DEFAULT_MASK, job.mask is not None, None)


def run_together(reruns: Sequence[Rerun]) -> list[Run]:
    """Run each model on its first batch, then each on its second, and so on. Several may share their ``steps``."""
    shared = {id(rerun.steps): rerun.steps for rerun in reruns}
    copies = {key: list(itertools.tee(steps, sum(id(r.steps) == key for r in reruns))) for key, steps in shared.items()}
    with ExitStack() as stack:
        stack.enter_context(watching_modules())
        forwards, writers = [], []
        for rerun in reruns:
            job = rerun.job
            stack.enter_context(job.model.callee.session())
            writers.append(stack.enter_context(MemoryWriter(find_group(False, TIMEOUT), _IN_MEMORY_BYTES)))
            forwards.append(
                Forward(job.model, rerun.schema, job.outputs, job.postprocess, Scorers({}, None), job.with_extras)
            )
            forwards[-1].stored = rerun.outputs
        for steps in zip(*(copies[id(rerun.steps)].pop() for rerun in reruns), strict=True):
            for rerun, step, forward, writer in zip(reruns, steps, forwards, writers, strict=True):
                indices, sections = forward.rows(step if rerun.job.postprocess is None else copy_of(step))
                writer.write(indices, **sections)
        return [
            Run(writer.finish(), Manifest(complete=True, provenance={**rerun.provenance, EXTRAS: forward.extras}))
            for rerun, forward, writer in zip(reruns, forwards, writers, strict=True)
        ]


def run_with_rounding(
    rerun: Rerun, coarse: LiveCallee, fine: LiveCallee, known: Run | None, precision: str
) -> list[Run]:
    """Run two forms of a model so that they differ by rounding alone, and not by the route of a token.

    Return the finer run first. ``known`` is that run as it is by itself, which serves if the model routes nothing.
    """
    routes = Routes(precision)
    leading = rerun.of(routes.leader(coarse))
    rounded = leading.run()
    if routes.exist:
        return run_together([leading, rerun.of(routes.follower(fine))])[::-1]
    return [rerun.of(fine).run() if known is None else known, rounded]


def most_noise(model: LiveCallee, precision: str) -> float:
    """Return how much of a measured distance counts as rounding. If routes cannot be seen, it may hold their flips."""
    return math.inf if "operations" in model.backend.capabilities else PRECISIONS[precision].tolerance


@contextmanager
def quietly() -> Iterator[None]:
    """Suppress isoeval's warnings, which the first run of a model has given already."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", IsoevalWarning)
        yield
