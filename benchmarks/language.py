"""compare_lm's third step on SmolLM2-135M-Instruct against its Q8_0 file, in windows of 512 tokens."""

import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import llama_cpp
import torch
import transformers
from timing import Figure, medians, memory_of

from isoeval.language.cost import teacher_forced
from isoeval.language.sides import opened
from isoeval.language.texts import SAMPLE, Text, windows_of

sys.path.append(str(Path(__file__).parent.parent))
from tests.language.files import SMOL, converted, write


def bytes_written() -> int:
    with open("/proc/self/io") as file:
        return next(int(line.split()[1]) for line in file if line.startswith("wchar"))


def figures() -> Iterator[Figure]:
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype="float32")
    with tempfile.TemporaryDirectory() as folder:
        path = write(Path(folder, "model.gguf"), converted(SMOL), "Q8_0")
        texts = {copies: Path(folder, f"{copies}.txt") for copies in (3, 30)}
        for copies, text in texts.items():
            text.write_text(SAMPLE.read_text("utf-8") * copies, "utf-8")
        threads = dict.fromkeys(("n_threads", "n_threads_batch"), torch.get_num_threads())
        engine = llama_cpp.Llama(path, n_ctx=512, logits_all=True, flash_attn=True, verbose=False, **threads)
        with opened((model, path), texts[3], None, None, None) as sides:
            windows = list(sides.windows())

            def step(copies: int = 3) -> None:
                assert teacher_forced(*sides.models, windows_of(Text(texts[copies]), sides.tokenizer, 512), 512)

            @torch.no_grad()
            def bare() -> None:
                for tokens in windows:
                    model(torch.tensor([tokens]), use_cache=False)
                    engine.reset()
                    engine.eval(tokens)

            times = medians({"step": step, "bare": bare}, rounds=5)
            before, short, long = bytes_written(), memory_of(step), memory_of(lambda: step(30))
            assert bytes_written() - before <= 2, "Only memory_of writes: one byte to /proc each time."
    yield Figure("step 3 vs the two models' bare passes", times["step"], times["bare"], at_most=1.2)
    yield Figure("step 3: the memory that it adds on ten times the text", long, short, "MiB", at_most=1.2)
