"""Flower's own FedAvg as its PyTorch quickstart has it: a round trains, then evaluates."""

import time

import numpy as np
import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg
from workload import BATCH, ROUNDS, Net, train

client = ClientApp()
server = ServerApp()


def unpack(message, context):
    """The model, and one batch."""
    model = Net()
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    with np.load(context.node_config["data"]) as file:
        images, labels = file["train_images"][:BATCH], file["train_labels"][:BATCH]
    return model, torch.from_numpy(images)[:, None] / 255, torch.from_numpy(labels)


@client.train()
def fit(message, context):
    model, images, labels = unpack(message, context)
    train(model, [(images, labels)])
    metrics = MetricRecord({"num-examples": len(labels)})
    reply = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
    return Message(reply, reply_to=message)


@client.evaluate()
@torch.no_grad()
def evaluate(message, context):
    model, images, labels = unpack(message, context)
    accuracy = (model.eval()(images).argmax(1) == labels).float().mean().item()
    metrics = MetricRecord({"num-examples": len(labels), "accuracy": accuracy})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)


@server.main()
def main(grid, context):
    def clock(server_round, arrays):
        print(f"ROUND {time.time()}", flush=True)

    strategy = FedAvg(min_train_nodes=3, min_evaluate_nodes=3, min_available_nodes=3)
    strategy.start(grid, ArrayRecord(Net().state_dict()), ROUNDS, evaluate_fn=clock)
