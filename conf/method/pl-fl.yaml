name: pl-fl
reveal_labels: false
phases:
  - {name: PL-FL, stages: [0, 1, 2], types: [II], threshold: "${threshold.schedule}"}
