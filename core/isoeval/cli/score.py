"""``isoeval score``: compute metrics from stored runs."""

from typing import Annotated

import typer

import isoeval
from isoeval.cli.options import AtLeast, By, Debug, Html, Json, Junit, Markdown, Metrics, crossed, page_saver
from isoeval.cli.shell import DIFFERENT, as_json, guarded, print_result


def score(
    context: typer.Context,
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help="One or more run folders.")],
    metric: Metrics = None,
    by: By = None,
    at_least: AtLeast = None,
    worst: Annotated[
        int, typer.Option("--worst", metavar="N", min=0, help="How many of the worst samples to show.")
    ] = 5,
    json: Json = False,
    html: Html = None,
    markdown: Markdown = None,
    junit: Junit = None,
    debug: Debug = False,
) -> None:
    """Compute metrics of stored runs, with no model, data or framework."""
    with guarded(debug or context.obj):
        from isoeval.cli.parsing import parse_limits
        from isoeval.evaluation.run import sections_of
        from isoeval.metrics.definitions import is_built_in_name
        from isoeval.metrics.ranking import ranked
        from isoeval.metrics.scorecards import scorecard
        from isoeval.reports import checks
        from isoeval.reports.scores import scores_json, scores_page, scores_text

        save, cards, columns = page_saver(html), [], crossed(by)
        save_markdown, save_junit = page_saver(markdown, "--markdown"), page_saver(junit, "--junit")
        floors = parse_limits(at_least or [], "--at-least")
        for path, run in [(path, isoeval.open_run(path)) for path in runs]:
            # The first release recorded only the names of a run's metrics.
            given = metric or ([] if "metrics" in run.provenance else list(filter(is_built_in_name, run.metrics)))
            cards.append(
                scorecard(
                    path, sections_of(run), run.index, run.provenance, run.complete, given, columns, worst, floors
                )
            )
        cards = ranked(cards)
        save_markdown(lambda: checks.markdown(checks.scores_summary(cards, columns)))
        save_junit(lambda: checks.junit(checks.scores_summary(cards, columns)))
        save(lambda: scores_page(cards, columns))
        text = as_json(scores_json(cards, columns)) if json else scores_text(cards, columns)
    print_result(text)
    raise typer.Exit(0 if all(card.passed for card in cards) else DIFFERENT)
