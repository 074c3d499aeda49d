"""DistilBERT, fine-tuned on SST-2, for a CSV of sentences. reviews.csv was written and labelled by a model."""

from typing import Any

from transformers import AutoModelForSequenceClassification, AutoTokenizer

NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
net = AutoModelForSequenceClassification.from_pretrained(NAME)
tokenizer = AutoTokenizer.from_pretrained(NAME)


def tokenize(texts: list[str]) -> Any:
    return tokenizer(texts, padding=True, truncation=True, return_tensors="pt", return_token_type_ids=False)
