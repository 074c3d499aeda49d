"""Print the table of docs/faults.md for GGUF files: python -m tests.language.table [smol | FAMILY ...]"""

import re
import sys
import tempfile
from pathlib import Path

from isoeval import compare_lm
from isoeval.language.texts import SAMPLE
from tests.language.files import FAULTS, SMOL, converted, save_tiny, write
from tests.language.peer import kl_on_the_same_tokens, peers_kl, save_base
from tests.language.ports import load

RIGHT, FAULTY = ("F32", "F16", "Q8_0", "Q4_0", "Q4_K_M"), ("F32", "Q8_0", "Q4_0")
SHORT = SAMPLE.read_text("utf-8")[:200]


def row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def misses_of(name, folder):
    source = SMOL if name == "smol" else save_tiny(folder / "model", name)
    original, conversion, path, misses = load(source), converted(source), folder / "candidate.gguf", 0
    plain = write(folder / "plain.gguf", conversion)
    if name == "smol":
        found = kl_on_the_same_tokens(plain, write(path, conversion, "Q8_0"), save_base(plain))
        print("Q8_0 against f32 on the same tokens: KL {:.4g}, and by llama-perplexity {:.4g}".format(*found))
        misses += abs(found[0] / found[1] - 1) > 0.05
    base = save_base(plain, [SAMPLE])
    row(name, "verdict", "error in float32", "KL", "top-1", "llama-perplexity's KL")
    for kind in RIGHT:
        result = compare_lm(original, write(path, conversion, kind))
        misses += not result.passed
        figures = f"{result.float32_error:.1e}", f"{result.kl:.2g}", f"{result.top1_agreement:.1%}"
        row(kind, "; ".join(result.causes) or "SAME", *figures, f"{peers_kl(path, base):.2g}")
    row("fault", "cause in Q4_0", "named", *(f"llama-perplexity's KL, {kind}" for kind in FAULTY))
    for fault, (_, expected) in FAULTS.items():
        named, peers = 0, []
        for kind in FAULTY:
            causes = compare_lm(original, write(path, conversion, kind, fault), SHORT, context=64).causes
            cause = next((cause for cause in causes if re.match(expected, cause)), None)
            named += cause is not None
            peers.append(f"{peers_kl(path, base):.2g}")
        misses += len(FAULTY) - named
        row(fault, cause or f"MISSED {causes}", f"{named} of {len(FAULTY)}", *peers)
    return misses


if __name__ == "__main__":
    total = 0
    for name in sys.argv[1:] or ("qwen2", "gemma", "smol"):
        with tempfile.TemporaryDirectory() as folder:
            total += misses_of(name, Path(folder))
    sys.exit(f"{total} verdicts are wrong." if total else None)
