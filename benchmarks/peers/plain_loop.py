"""FedAvg as a plain PyTorch loop."""

import copy

from workload import DEVICE, ROUNDS, Net, Scorer, shards, shuffled_batches, train

model, score = Net().to(DEVICE), Scorer()
for _ in range(ROUNDS):
    states = []
    for images, labels in shards():
        local = copy.deepcopy(model)
        train(local, shuffled_batches(images, labels))
        states.append(local.state_dict())
    model.load_state_dict(
        {key: sum(state[key] for state in states) / len(states) for key in states[0]}
    )
    score(model)
