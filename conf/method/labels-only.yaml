name: labels-only
reveal_labels: false
phases:
  - {name: Labels only, stages: [0, 1, 2], types: [I, II], threshold: null}
