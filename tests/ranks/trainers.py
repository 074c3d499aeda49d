"""What each of two ranks does with the loaders of training libraries."""

import os
import sys

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, SubsetRandomSampler

import isoeval

SAMPLES = [{"x": np.float32([number]), "labels": number} for number in range(37)]


class Stream(IterableDataset):
    def __iter__(self):
        return iter(SAMPLES)


def check(loader, numbers=range(37)):
    run = isoeval.evaluate(lambda x: x[:, 0], loader, timeout=60)
    assert run.provenance["ranks"] == 2
    assert run.index.tolist() == run.read("output").tolist() == run.read("labels").tolist() == list(numbers)


def loaders():
    import accelerate
    import lightning
    import transformers

    accelerator = accelerate.Accelerator(cpu=True)
    check(accelerator.prepare(DataLoader(SAMPLES, 4, shuffle=True, drop_last=True)))
    check(accelerator.prepare(DataLoader(SAMPLES, batch_sampler=[list(range(k, 37, 5)) for k in range(5)])))
    check(accelerator.prepare(DataLoader(Stream(), 4)))
    check(accelerate.data_loader.prepare_data_loader(DataLoader(Stream(), 4), dispatch_batches=False))

    class Net(torch.nn.Linear):
        def forward(self, x, labels=None):
            return x

    arguments = transformers.TrainingArguments(sys.argv[2], use_cpu=True, per_device_eval_batch_size=4, report_to=[])
    check(transformers.Trainer(Net(1, 1), arguments).get_eval_dataloader(SAMPLES))

    fabric = lightning.Fabric(accelerator="cpu", devices=2, strategy="ddp")
    fabric.launch()
    check(fabric.setup_dataloaders(DataLoader(SAMPLES, 4, shuffle=True, num_workers=1)))
    check(fabric.setup_dataloaders(DataLoader(SAMPLES, 4, sampler=SubsetRandomSampler(range(5, 16)))), range(5, 16))


if __name__ == "__main__":
    os.chdir(sys.argv[2])
    globals()[sys.argv[1]]()
