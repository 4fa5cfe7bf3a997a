"""A plain timm loop with DINOv2-small, at 224 pixels in float32.

Given a folder of sites and `fit`, it goes on to fit and score a logistic regression.
"""

import os
import sys
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from torch.utils.data import DataLoader

files = sorted(path for path in Path(sys.argv[1]).rglob("*") if path.suffix in (".jpg", ".png"))
name = "vit_small_patch14_dinov2.lvd142m"
model = timm.create_model(name, pretrained=True, num_classes=0, img_size=224).eval()
prepare = timm.data.create_transform(
    **timm.data.resolve_data_config({"input_size": (3, 224, 224)}, model=model)
)
loader = DataLoader(
    files,
    16,
    num_workers=len(os.sched_getaffinity(0)),
    multiprocessing_context="fork",
    collate_fn=lambda paths: torch.stack([prepare(Image.open(p).convert("RGB")) for p in paths]),
)
with torch.inference_mode():
    features = torch.cat([model(batch) for batch in loader]).numpy()

if "fit" in sys.argv[2:]:
    from sklearn.linear_model import LogisticRegression

    splits, labels = (np.array([path.parts[at] for path in files]) for at in (-3, -2))
    known, test = (splits == "train") & (labels != "unlabelled"), splits == "test"
    head = LogisticRegression(max_iter=1000).fit(features[known], labels[known])
    print(head.score(features[test], labels[test]))
