"""ImageFolder and a DataLoader on all cores: FOLDER SIZE reads, and FOLDER SIZE RUN predicts."""

import csv
import os
import sys
import time
from pathlib import Path

import torch
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder
from torchvision.transforms import Compose, PILToTensor, Resize

folder, size, *run = sys.argv[1:]
started = time.perf_counter()
images = ImageFolder(folder, Compose([Resize((int(size), int(size))), PILToTensor()]))
loader = DataLoader(images, 256, num_workers=len(os.sched_getaffinity(0)))
if run:
    from twopfl_flwr.learning.model_file import read

    network, about = read(Path(run[0], "model.safetensors"), torch.device("cpu"))
    model = network.model.eval()
    with torch.no_grad():
        confidences, guesses = torch.cat(
            [model(batch / 255).softmax(1) for batch, _ in loader]
        ).max(1)
    with Path(run[0], "plain.csv").open("w") as file:
        rows = zip(images.samples, guesses.tolist(), confidences.tolist(), strict=True)
        csv.writer(file).writerows(
            (path, about.classes[guess], share) for (path, _), guess, share in rows
        )
else:
    for _ in loader:
        pass
print(time.perf_counter() - started)
