name: lpl-fl
reveal_labels: false
phases:
  - {name: L&PL-FL, stages: [0, 1, 2], types: [I, II], threshold: "${threshold.schedule}"}
