name: ideal
reveal_labels: true
phases:
  - {name: Ideal, stages: [0, 1, 2], types: [I], threshold: null}
