"""The sides of a comparison that are models, and so can be run again."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

from isoeval.comparison.results import Comparison
from isoeval.comparison.sides import ROLES, Side
from isoeval.data.steps import copy_of
from isoeval.evaluation.job import Evaluation
from isoeval.evaluation.picking import Picked
from isoeval.evaluation.probes import PADDING
from isoeval.evaluation.rerunning import Rerun, masked
from isoeval.evaluation.run import Run, sections_of
from isoeval.models.live import LiveCallee, as_module

# The first so many samples, or those with some indices. None is all of them, in the batches of the first run.
Samples = int | Collection[int] | None

# How many samples are run again, unless their outputs take more than so many bytes.
_FEW_SAMPLES, _FEW_BYTES = 32, 64 * 1024**2
_WORST_SAMPLES = 8


@dataclass(frozen=True)
class LiveSides:
    """Both sides by role, the evaluation of each that is a model, and a function that reads samples for those."""

    sides: Mapping[str, Side]
    jobs: Mapping[str, Evaluation]
    pick: Callable[[Samples], Mapping[str, Picked]]

    @property
    def modules(self) -> dict[str, LiveCallee]:
        """The sides that are a framework's modules."""
        return {role: module for role, job in self.jobs.items() if (module := as_module(job.model.callee))}

    @property
    def few(self) -> int:
        """How many of the first samples a check runs."""
        sections = sections_of(self.sides[ROLES[0]].run)
        fitting = sections.rows_per_window(
            [name for name in sections.all_fields if name.startswith("outputs/")], _FEW_BYTES
        )
        return min(max(fitting, 2), _FEW_SAMPLES, len(sections.index))

    def reruns(self, samples: Samples) -> dict[str, Rerun]:
        """Return each model with some samples. Only all of them are not held, and can be run just once."""
        found = {}
        for role, picked in self.pick(samples).items():
            run, steps = self.sides[role].run, masked(picked.steps, self.jobs[role])
            known = {key: run.provenance[key] for key in ("input_stage", "schema", PADDING) if key in run.provenance}
            held = steps if samples is None else list(map(copy_of, steps))
            found[role] = Rerun(self.jobs[role], picked.schema, held, sections_of(run)["outputs"].fields, known)
        return found

    def side(self, role: str, run: Run) -> Side:
        """Return another run of a model under that side's name."""
        return Side(self.sides[role].title, run)


def worst_samples(result: Comparison) -> list[int]:
    """Return a few of the samples that fail worst, taking from each field in turn."""
    ranked = sorted((rank, sample) for own in result.fields.values() for rank, sample in enumerate(own.worst))
    return list(dict.fromkeys(sample for _, sample in ranked))[:_WORST_SAMPLES]
