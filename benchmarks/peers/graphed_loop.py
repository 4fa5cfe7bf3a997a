"""The plain loop on a GPU, with its step captured once as a CUDA graph."""

import torch
from workload import BATCH, DEVICE, ROUNDS, Net, Scorer, sgd, shards, shuffled_batches, step

model, local, score = Net().to(DEVICE), Net().to(DEVICE), Scorer()
optimiser, graph, stream = sgd(local.parameters()), torch.cuda.CUDAGraph(), torch.cuda.Stream()
fixed = [tensor[:BATCH].clone() for tensor in shards()[0]]
torch.cuda.synchronize()
with torch.cuda.stream(stream):
    for _ in range(3):
        step(local, optimiser, *fixed)
with torch.cuda.graph(graph, stream=stream):
    step(local, optimiser, *fixed)

for _ in range(ROUNDS):
    states = []
    for images, labels in shards():
        local.load_state_dict(model.state_dict())
        for state in optimiser.state.values():
            state["momentum_buffer"].zero_()
        for batch in shuffled_batches(images, labels):
            for kept, new in zip(fixed, batch, strict=True):
                kept.copy_(new)
            graph.replay()
        states.append({key: tensor.clone() for key, tensor in local.state_dict().items()})
    model.load_state_dict(
        {key: sum(state[key] for state in states) / len(states) for key in states[0]}
    )
    score(model)
