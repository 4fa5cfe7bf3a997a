"""The job that every peer runs: FedAvg over ten equal clients, with the data in memory."""

import ctypes
import json
import os
import time
from functools import cache

import numpy as np
import torch
from torch import nn

JOB = json.loads(os.environ["BENCHMARK_JOB"])
CLIENTS, BATCH, ROUNDS, DEVICE = 10, 64, JOB["rounds"], JOB["device"]
LEARNING_RATE, MOMENTUM, WEIGHT_DECAY = 0.05, 0.9, 5e-4
BLOCKS = {
    "small": [(16, True), (32, True), (64, True)],
    "wide": [(32, False), (32, True), (64, False), (64, True), (128, True)],
}[JOB["model"]]
ON_GPU = DEVICE != "cpu"
BFLOAT16 = JOB["tweaked"] and (ON_GPU or torch.cpu._is_avx512_bf16_supported())

torch.backends.cudnn.benchmark = True
if JOB["tweaked"]:
    ctypes.CDLL(None).mallopt(-1, 2**30)
    ctypes.CDLL(None).mallopt(-3, 2**25)


class Net(nn.Sequential):
    """The usual order of layers or, when tweaked, twopfl's order and memory layout."""

    def __init__(self):
        layers, channels = [], 1
        for width, pooled in BLOCKS:
            tail = [nn.ReLU(inplace=True), *[nn.MaxPool2d(2)] * pooled]
            layers += [nn.Conv2d(channels, width, 3, padding=1, bias=False), nn.BatchNorm2d(width)]
            layers += reversed(tail) if JOB["tweaked"] else tail
            channels = width
        head = [nn.Flatten(), nn.Linear(9 * channels, 128), nn.ReLU(), nn.Linear(128, 10)]
        super().__init__(*layers, *head)
        if JOB["tweaked"]:
            self.to(memory_format=torch.channels_last)


def load(split):
    with np.load(JOB["data"]) as file:
        images, labels = file[f"{split}_images"], file[f"{split}_labels"]
    images, labels = (torch.from_numpy(array).to(DEVICE) for array in (images, labels))
    return images[:, None] / 255 * 4 - 1.5, labels


@cache
def shards():
    images, labels = load("train")
    return list(zip(images.chunk(CLIENTS), labels.chunk(CLIENTS), strict=True))


def sgd(parameters, lr=LEARNING_RATE):
    return torch.optim.SGD(
        parameters, lr, MOMENTUM, weight_decay=WEIGHT_DECAY, nesterov=True, fused=ON_GPU
    )


def shuffled_batches(images, labels):
    order = torch.randperm(len(labels), device=labels.device)
    return zip(images[order].split(BATCH), labels[order].split(BATCH), strict=True)


def step(model, optimiser, images, labels):
    optimiser.zero_grad()
    with torch.autocast(DEVICE, torch.bfloat16, BFLOAT16):
        logits = model(images)
    nn.functional.cross_entropy(logits.float(), labels).backward()
    optimiser.step()


def train(model, batches):
    model.to(DEVICE).train()
    optimiser = sgd(model.parameters())
    for images, labels in batches:
        step(model, optimiser, images, labels)


class Scorer:
    """Call after each round. It prints the line that the benchmark reads."""

    def __init__(self):
        self.images, self.labels = load("test")

    @torch.no_grad()
    def __call__(self, model):
        model.to(DEVICE).eval()
        batches = self.images.split(4096 if ON_GPU else 128)
        guesses = torch.cat([model(batch).argmax(1) for batch in batches])
        accuracy = (guesses == self.labels).float().mean().item()
        print(f"ROUND {time.time()} {accuracy}", flush=True)
