"""What each of two ranks does with training libraries: their loaders, their models, and the recipes in the docs."""

import copy
import os
import re
import sys
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, SubsetRandomSampler

import isoeval

SAMPLES = [{"x": np.float32([number]), "labels": number} for number in range(37)]

X = np.random.default_rng(0).normal(size=(37, 4)).astype("float32")
Y = np.random.default_rng(1).integers(0, 3, 37)
PAIRS = list(zip(X, Y, strict=True))
PAGE = Path(__file__).resolve().parents[2] / "docs" / "trainers.md"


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


def recipe(mark, **names):
    """Run the page's one block that has `mark` in it, and return its names."""
    (block,) = (block for block in re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL) if mark in block)
    names["isoeval"] = isoeval
    exec(block, names)
    return names


def check_exact(run, forward, output="output"):
    """Hold a run equal to a plain loop over all the samples."""
    logits = np.concatenate([forward(X[start : start + 4]) for start in range(0, 37, 4)])
    assert (run.provenance["ranks"], run.index.tolist()) == (2, list(range(37)))
    np.testing.assert_array_equal(run.read(output).astype("float32"), logits)
    np.testing.assert_array_equal(run.read(next(name for name in run.fields if name.startswith("labels/"))), Y)
    assert run.metrics == {"accuracy": np.mean(logits.argmax(1) == Y)}


def in_bfloat16(net):
    def forward(x):
        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
            return copy.deepcopy(net).eval()(torch.from_numpy(x)).float().numpy()

    return forward


class Classifier(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = torch.nn.Sequential(torch.nn.Dropout(0.5), torch.nn.Linear(4, 3))
        # With a buffer, a call of DistributedDataParallel waits for the other rank.
        self.register_buffer("scale", torch.ones(1))

    def forward(self, x):
        return self.layers(x * self.scale)


def check_wrapped(wrapped):
    """A wrapper hides neither the inputs' names nor the weights, and a rank with no batch stalls no other."""
    one_batch = {"x": X[:3], "labels": Y[:3]}
    run = isoeval.evaluate(wrapped, one_batch, timeout=10)
    np.testing.assert_array_equal(run.read("output"), in_bfloat16(Classifier())(X[:3]))
    assert run.provenance["weights"] == isoeval.evaluate(Classifier(), one_batch).provenance["weights"]
    assert [spec.name for spec in isoeval.load_model(wrapped).inputs] == ["x"]
    assert all(module.training for module in wrapped.modules())
    assert any(isinstance(module, torch.nn.parallel.DistributedDataParallel) for module in wrapped.modules())


def accelerate_recipe():
    import accelerate

    accelerator = accelerate.Accelerator(cpu=True, mixed_precision="bf16")
    names = recipe("accelerator.prepare", accelerator=accelerator, net=Classifier(), test_loader=DataLoader(PAIRS, 4))
    check_exact(names["run"], in_bfloat16(Classifier()))
    check_exact(
        isoeval.evaluate(names["net"], names["test_loader"], metrics="accuracy", out="a"), in_bfloat16(Classifier())
    )
    check_wrapped(accelerator.prepare(Classifier()))


def hugging_face_recipe():
    import transformers

    class Net(Classifier):
        def forward(self, x, labels=None):
            logits = super().forward(x)
            loss = None if labels is None else torch.nn.functional.cross_entropy(logits, labels)
            return transformers.modeling_outputs.SequenceClassifierOutput(loss=loss, logits=logits)

    data = [{"x": x, "labels": y} for x, y in PAIRS]
    options = {"use_cpu": True, "bf16": True, "per_device_eval_batch_size": 4, "num_train_epochs": 1, "report_to": []}
    arguments = transformers.TrainingArguments("hf", eval_strategy="epoch", save_strategy="no", **options)
    net = Net()
    trainer = recipe("ExactTrainer", transformers=transformers)["ExactTrainer"](net, arguments, None, data, data)
    runs, evaluate = [], isoeval.evaluate
    with mock.patch.object(isoeval, "evaluate", lambda *a, **k: runs.append(evaluate(*a, **k)) or runs[-1]):
        untrained = trainer.evaluate()
        trainer.train()
        predicted = trainer.predict(data)
    check_exact(runs[0], in_bfloat16(Classifier()), "logits")
    check_exact(runs[1], in_bfloat16(net.layers), "logits")
    assert untrained["eval_accuracy"] == runs[0].metrics["accuracy"]
    assert trainer.state.log_history[-2]["eval_accuracy"] == runs[1].metrics["accuracy"]
    np.testing.assert_array_equal(predicted.predictions, runs[1].read("logits"))


def lightning_recipes():
    import lightning

    options = {"accelerator": "cpu", "devices": 2, "strategy": "ddp", "precision": "bf16-mixed"}
    fabric = lightning.Fabric(**options)
    fabric.launch()
    check_wrapped(fabric.setup(Classifier()))
    names = recipe("fabric.setup", fabric=fabric, net=Classifier(), test_loader=DataLoader(PAIRS, 4))
    check_exact(names["run"], in_bfloat16(Classifier()))
    for resume in (False, True):
        run = isoeval.evaluate(
            fabric.setup(Classifier()), DataLoader(PAIRS, 4), metrics="accuracy", out="f", resume=resume
        )
        check_exact(run, in_bfloat16(Classifier()))

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Classifier()

        def forward(self, x):
            return self.net(x)

        def training_step(self, batch):
            assert self.net.training
            return torch.nn.functional.cross_entropy(self(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    callback = recipe("lightning.Callback", lightning=lightning, test_loader=DataLoader(PAIRS, 4))["Evaluate"]()
    best = lightning.pytorch.callbacks.ModelCheckpoint("best", monitor="accuracy", mode="max")
    trainer, module = lightning.Trainer(max_epochs=2, callbacks=[callback, best], logger=False, **options), Module()
    trainer.fit(module, DataLoader(PAIRS, 4))
    run = isoeval.open_run("runs/epoch-1")
    check_exact(run, in_bfloat16(module.net))
    assert trainer.callback_metrics["accuracy"] == np.float32(run.metrics["accuracy"]) <= best.best_model_score


def torch_recipes():
    accelerate_recipe()
    hugging_face_recipe()
    lightning_recipes()


def paddle_recipe():
    import paddle

    class Pairs(paddle.io.Dataset):
        def __len__(self):
            return len(PAIRS)

        def __getitem__(self, index):
            return PAIRS[index]

    paddle.distributed.init_parallel_env()
    net = paddle.nn.Sequential(paddle.nn.Dropout(0.5), paddle.nn.Linear(4, 3))
    model = paddle.Model(net)
    model.prepare(paddle.optimizer.SGD(0.1, net.parameters()), paddle.nn.CrossEntropyLoss())
    callback = recipe("paddle.callbacks", paddle=paddle, test_set=Pairs())["Evaluate"]()
    model.fit(Pairs(), batch_size=4, epochs=2, verbose=0, callbacks=[callback])
    assert net.training
    net.eval()
    check_exact(isoeval.open_run("runs/epoch-1"), lambda x: net(paddle.to_tensor(x)).numpy())


if __name__ == "__main__":
    warnings.simplefilter("error", isoeval.IsoevalWarning)
    os.chdir(sys.argv[2])
    globals()[sys.argv[1]]()
