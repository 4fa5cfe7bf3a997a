"""FedAvg on BlazeFL's thread pool, one client a core."""

import os

import torch
from blazefl.contrib import FedAvgBaseServerHandler, FedAvgThreadPoolClientTrainer
from blazefl.contrib.fedavg import FedAvgUplinkPackage
from blazefl.core import deserialize_model, serialize_model
from workload import (
    BATCH,
    CLIENTS,
    DEVICE,
    JOB,
    LEARNING_RATE,
    ROUNDS,
    Net,
    Scorer,
    shards,
    shuffled_batches,
    train,
)


class Selector:
    def select_model(self, model_name):
        return Net()


class InMemory:
    clients = shards()

    def get_dataloader(self, type_, cid, batch_size, generator):
        return shuffled_batches(*self.clients[cid])


class Trainer(FedAvgThreadPoolClientTrainer):
    """The stock trainer has no momentum, and cannot flatten channels-last kernels."""

    def train(self, model, model_parameters, train_loader, cid, **_):
        deserialize_model(model, model_parameters)
        train(model, train_loader)
        flat = serialize_model(model.to(memory_format=torch.contiguous_format))
        return FedAvgUplinkPackage(cid, flat, 1)


class Handler(FedAvgBaseServerHandler):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.model.to(memory_format=torch.contiguous_format)


torch.set_num_threads(1)
data, score = InMemory(), Scorer()
threads = JOB.get("threads") or len(os.sched_getaffinity(0))
handler = Handler(Selector(), "cnn", data, ROUNDS, CLIENTS, 1.0, DEVICE, BATCH, 0)
trainer = Trainer(Selector(), "cnn", data, DEVICE, CLIENTS, 1, BATCH, LEARNING_RATE, 0, threads)
scored = Net()
while not handler.if_stop():
    trainer.local_process(handler.downlink_package(), handler.sample_clients())
    for package in trainer.uplink_package():
        handler.load(package)
    scored.load_state_dict(handler.model.state_dict())
    score(scored)
