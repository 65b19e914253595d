"""Run by test_frameworks.py, as `framework_runs.py FRAMEWORK STORE WORK`. It starts its ranks, where it can by forking,
since importing the frameworks is most of the cost.

It trains on two ranks for three epochs of five steps, saves checkpoints on the way, and then resumes from each. Every
rank writes down the batches that each run gave it, and what each validation counted. The loaders are made before any
process group exists, as users make them.
"""

import faulthandler
import json
import os
import sys
from pathlib import Path

import torch

import rl_prep

FRAMEWORK, STORE, WORK = sys.argv[1], sys.argv[2], Path(sys.argv[3])
EPOCHS, STEPS = 3, 5


def forked(run, ranks):
    def start(rank):
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks))
        faulthandler.dump_traceback_later(200, exit=True)  # a rank that waits forever says where
        run()

    torch.multiprocessing.start_processes(start, nprocs=ranks, start_method="fork")


def validation_loaders():
    return {folder.name: rl_prep.Loader(folder, split="val", workers=1) for folder in sorted(WORK.glob("val-*"))}


def report(run, **counted):
    (WORK / f"{run}.{torch.distributed.get_rank()}.json").write_text(json.dumps(counted))


def new_loader():
    return rl_prep.Loader(rl_prep.EpisodeDataset(STORE, rl_prep.Goals(obs="state")), 3, workers=1)


def record(run, batch):
    with open(WORK / f"{run}.{torch.distributed.get_rank()}.jsonl", "a") as file:
        print(json.dumps({key: batch[key].tolist() for key in ("index", "goals", "repeat") if key in batch}), file=file)


def in_a_plain_loop():
    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.BatchNorm1d(1)).eval()
    for name, loader in validation_loaders().items():
        sums = torch.zeros(2)
        for batch in loader:
            with torch.no_grad():
                model(batch["index"].float()[:, None])
            own = torch.tensor([len(batch["index"]), batch["index"].sum()])
            torch.distributed.all_reduce(own)  # would hang on unequal counts
            sums += own
        report(f"plain-{name}", count=float(sums[0]), mean=float(sums[1] / sums[0]))
    for folder in WORK.glob("train-*"):
        for batch in rl_prep.Loader(folder, 4):
            torch.distributed.all_reduce(torch.ones(1))
            record(folder.name, batch)
    torch.distributed.barrier()


if FRAMEWORK.startswith("ddp"):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self, run):
            super().__init__()
            self.run, self.net = run, torch.nn.Linear(2, 1)

        def training_step(self, batch):
            record(self.run, batch)
            return self.net(batch["goals"]).sum()

        def validation_step(self, batch):
            size = float(len(batch["index"]))  # Lightning rounds the ranks' mean of whole sizes down
            self.log("mean", batch["index"].float().mean(), sync_dist=True, batch_size=size)
            self.log("count", size, reduce_fx="sum", sync_dist=True)

        def on_validation_end(self):
            report(self.run, **{name: float(value) for name, value in self.trainer.callback_metrics.items()})

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0)


def with_lightning():
    from lightning.pytorch.callbacks import ModelCheckpoint

    def new_trainer(strategy, devices=2, callbacks=()):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        return lightning.Trainer(
            accelerator="cpu",
            devices=devices,
            strategy=strategy,
            max_epochs=EPOCHS,
            callbacks=list(callbacks),
            enable_checkpointing=bool(callbacks),
            **quiet,
        )

    def fit(run, loader, checkpoint=None, callbacks=()):
        strategy = "ddp_fork" if FRAMEWORK == "ddp_spawn" and run != "7" else FRAMEWORK  # a spawn imports all again
        new_trainer(strategy, 2, callbacks).fit(Module(run), loader, ckpt_path=checkpoint and WORK / checkpoint)

    resumes = {"7": "step=7.ckpt", "5": "epoch=0.ckpt", "10": "step=10.ckpt"}
    loaders = {run: new_loader() for run in ("0", *resumes)}
    data = loaders["0"].dataset
    plain = torch.utils.data.DataLoader(data, 3, sampler=rl_prep.WeightedSampler([1] * len(data), 30))
    savers = [
        ModelCheckpoint(WORK, "{step}", every_n_train_steps=1, save_top_k=-1),
        ModelCheckpoint(WORK, "{epoch}", save_top_k=-1),
    ]
    fit("0", loaders["0"], callbacks=savers)
    for run in resumes:
        fit(run, loaders[run], resumes[run])
    if FRAMEWORK == "ddp":
        fit("sampler", plain)
    else:
        for name, loader in validation_loaders().items():
            new_trainer("ddp_fork", 4).validate(Module(f"lightning-{name}"), loader, verbose=False)


def with_accelerate(loaders, sampler):
    validation = validation_loaders()
    accelerator = accelerate.Accelerator(cpu=True)
    for done, loader in loaders.items():
        loader = accelerator.prepare(loader)
        for epoch in range(done // STEPS, EPOCHS):
            loader.set_epoch(epoch)
            for batch in (
                accelerator.skip_first_batches(loader, done % STEPS) if done and epoch == done // STEPS else loader
            ):
                record(done, batch)
    data = loaders[0].dataset
    try:
        next(iter(accelerator.prepare(torch.utils.data.DataLoader(data, 3, sampler=sampler))))
    except rl_prep.RlPrepError as error:
        (WORK / "refusal.txt").write_text(str(error))
    whole = rl_prep.WeightedSampler([1] * len(data), 30, world_size=1)
    for batch in accelerator.prepare(torch.utils.data.DataLoader(data, 3, sampler=whole)):
        record("prepared", batch)
        outer = accelerator.gradient_state.active_dataloader
        for name, loader in validation.items():  # inside a pass of one of accelerate's own loaders
            index = torch.cat([accelerator.gather_for_metrics(own["index"]) for own in accelerator.prepare(loader)])
            report(f"accelerate-{name}", count=len(index), mean=float(index.float().mean()))
        assert accelerator.gradient_state.active_dataloader is outer


def with_the_trainer(loaders):
    class Trainer(transformers.Trainer):
        def get_train_dataloader(self):
            return loaders[done]

        def compute_loss(self, model, inputs, **_):
            record(f"trainer-{done}", inputs)
            return model(inputs["goals"]).sum()

    for done in loaders:
        arguments = transformers.TrainingArguments(
            WORK / f"trainer-{done}",
            num_train_epochs=EPOCHS,
            save_steps=100 if done else 1,
            use_cpu=True,
            ddp_backend="gloo",
            report_to="none",
            disable_tqdm=True,
        )
        checkpoint = str(WORK / f"trainer-0/checkpoint-{done}") if done else None
        Trainer(torch.nn.Linear(2, 1), arguments).train(resume_from_checkpoint=checkpoint)


def evaluating_with_the_trainer():
    class Model(torch.nn.Linear):
        def forward(self, index, repeat, **_):
            return {"loss": index[~repeat].float().mean(), "logits": index}

    class Trainer(transformers.Trainer):
        def get_eval_dataloader(self, eval_dataset=None):
            return loader

    for name, loader in validation_loaders().items():  # noqa: B007
        arguments = transformers.TrainingArguments(
            WORK / "evaluation",
            per_device_eval_batch_size=int(name.rpartition("-")[2]),
            label_names=["index"],
            use_cpu=True,
            ddp_backend="gloo",
            report_to="none",
            disable_tqdm=True,
        )
        trainer = Trainer(Model(1, 1), arguments, compute_metrics=lambda given: {"count": len(given.predictions)})
        metrics = trainer.evaluate()
        report(f"trainer-{name}", count=metrics["eval_count"], mean=metrics["eval_loss"])


def with_hugging_face():
    first, second = ({done: new_loader() for done in (0, 7, 5)} for _ in range(2))
    with_accelerate(first, rl_prep.WeightedSampler([1] * 27))
    with_the_trainer(second)
    evaluating_with_the_trainer()


if __name__ == "__main__":
    if FRAMEWORK.startswith("ddp"):
        with_lightning()
    elif FRAMEWORK == "plain":
        import torch._dynamo  # which DistributedDataParallel would import on each rank

        forked(in_a_plain_loop, 4)
    else:
        import accelerate
        import transformers

        transformers.Trainer  # noqa: B018 (this imports it, once for both ranks)
        forked(with_hugging_face, 2)
