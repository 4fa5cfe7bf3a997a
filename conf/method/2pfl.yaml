name: 2pfl
reveal_labels: false
# `stages` are positions in `rounds`; `threshold` is how φ is set, or null for true labels only.
phases:
  - {name: Phase 1, stages: [0], types: [I, II], threshold: null}
  - {name: Phase 2, stages: [1], types: [I, II, III], threshold: "${threshold.schedule}"}
  - {name: Phase 2+, stages: [2], types: [I, II, III], threshold: "${threshold.schedule}"}
