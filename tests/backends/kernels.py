"""A Triton kernel, which reads its tensors by their addresses."""

import torch
import triton
from triton import language


@triton.jit
def _kernel(rows, factors, shifts, results, WIDTH: language.constexpr):
    columns = language.arange(0, WIDTH)
    places = language.program_id(0) * WIDTH + columns
    product = language.load(rows + places).to(language.float32) * language.load(factors + columns)
    language.store(results + places, product + language.load(shifts + columns))


def scaled_and_shifted(rows, factors, shifts):
    results = torch.empty_like(rows)
    _kernel[(len(rows),)](rows, factors, shifts, results, rows.shape[1])
    return results
