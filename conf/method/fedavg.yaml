name: fedavg
reveal_labels: false
phases:
  - {name: FedAvg, stages: [0, 1, 2], types: [I], threshold: null}
