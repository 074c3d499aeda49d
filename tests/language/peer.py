"""What llama-perplexity says of a file, and our KL on the same tokens."""

import re
import subprocess
from pathlib import Path

import numpy as np

from isoeval import compare_lm
from isoeval.language.texts import SAMPLE
from tests.support import ROOT

CONTEXT = 256


def llama_perplexity(path, *arguments):
    command = ["llama-perplexity", "-m", path, "--threads", 2, "-c", CONTEXT, "-b", CONTEXT, *arguments]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    return done.stdout + done.stderr


def save_base(path, texts=(SAMPLE, ROOT / "LICENSE")):
    """Store a file's log-probabilities, which the KL is taken from."""
    base, text = Path(path).with_suffix(".base"), Path(path).with_suffix(".txt")
    text.write_text("".join(re.sub(r"\s+", " ", own.read_text("utf-8")) for own in texts), "utf-8")
    llama_perplexity(path, "-f", text, "--kl-divergence-base", base)
    return base


def peers_kl(path, base, *options):
    printed = llama_perplexity(path, "--kl-divergence-base", base, "--kl-divergence", *options)
    return float(re.search(r"Mean +KLD: +(\S+)", printed)[1])


def kl_on_the_same_tokens(reference, candidate, base, adds_bos=False):
    """Return our KL and the peer's. It scores the second half of each chunk, whose tokens its base file lists."""
    length, _, chunks = np.fromfile(base, "int32", 3, offset=8)
    tokens = np.fromfile(base, "int32", length * chunks, offset=20).reshape(chunks, length)
    if adds_bos:
        tokens[:, 0] = tokens[0, 0]
    cost = compare_lm(reference, candidate, tokens, check_float32=False).cost
    # From 32 tokens at once, conda-forge's build multiplies in float32 through BLAS, and so rounds less than ggml does.
    return np.mean(cost.by_position[length // 2 :]), peers_kl(candidate, base, "-ub", 16)
