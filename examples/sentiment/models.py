"""DistilBERT, fine-tuned on SST-2, and a loader that tokenises sentences of differing lengths."""

from typing import Any

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"

# Written and labelled by a model, for this example. 1 is positive.
SENTENCES = [
    ("Wonderful.", 1),
    ("A dull film that wastes a fine cast.", 0),
    ("I laughed from the first scene to the last, and would gladly see it again tomorrow.", 1),
    ("Avoid it.", 0),
    ("The plot makes no sense, the jokes fall flat, and it goes on for nearly three hours.", 0),
    ("Warm, clever and beautifully shot.", 1),
    ("It is not as bad as the reviews say.", 1),
]


def net() -> torch.nn.Module:
    return AutoModelForSequenceClassification.from_pretrained(NAME)


def loader() -> torch.utils.data.DataLoader[Any]:
    tokenizer = AutoTokenizer.from_pretrained(NAME)

    def collate(samples: list[tuple[str, int]]) -> dict[str, Any]:
        sentences, labels = map(list, zip(*samples, strict=True))
        tokens = tokenizer(sentences, padding=True, return_tensors="pt", return_token_type_ids=False)
        return {**tokens, "labels": torch.tensor(labels), "sentence": sentences}

    return torch.utils.data.DataLoader(SENTENCES, batch_size=3, collate_fn=collate)
