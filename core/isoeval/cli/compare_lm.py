"""``isoeval compare-lm``: check whether a language model still is its original."""

from pathlib import Path
from typing import Annotated

import typer

import isoeval
from isoeval.cli.options import Debug, Device, Html, Json, option, page_saver, switch
from isoeval.cli.shell import DIFFERENT, as_json, guarded, print_result
from isoeval.reports import summaries

_SIDE_HELP = "hf:NAME, a model's folder, a .gguf file, a server's URL, or file.py:name."


def compare_lm(
    context: typer.Context,
    reference: Annotated[str, typer.Argument(metavar="REFERENCE", help=_SIDE_HELP)],
    candidate: Annotated[str, typer.Argument(metavar="CANDIDATE", help="Likewise.")],
    text: Annotated[str | None, option("--text", "FILE", "A text file, or JSON Lines of prompts or chats.")] = None,
    max_kl: Annotated[float | None, option("--max-kl", "KL", "Fail if the mean KL divergence is above this.")] = None,
    length: Annotated[int | None, option("--context", "N", "The most tokens seen at once: 512 by default.")] = None,
    tokenizer: Annotated[str | None, option("--tokenizer", "NAME", "hf:NAME or a folder, if no side has one.")] = None,
    device: Device = None,
    no_check_float32: Annotated[bool, switch("--no-check-float32", "Judge by the KL, and not the weights.")] = False,
    html: Html = None,
    json: Json = False,
    debug: Debug = False,
) -> None:
    """Check whether a converted, quantised or served language model still is its original."""
    with guarded(debug or context.obj):
        save = page_saver(html)
        result = isoeval.compare_lm(
            reference,
            candidate,
            None if text is None else Path(text),
            max_kl=max_kl,
            context=length,
            tokenizer=tokenizer,
            device=device,
            check_float32=not no_check_float32,
        )
        save(result.to_html)
    print_result(as_json(summaries.language_json(result)) if json else result)
    raise typer.Exit(0 if result.passed else DIFFERENT)
