dataset:
  source: sites
  root: /study/sites
  name: null
  size: null
  channels: null
  classes: null
  test: null
  rounds:
  - 10
  - 7
  - 5
  threshold_range:
  - 0.5
  - 0.9
  mirror: false
  shift: 0.07
  warp: 0.0
protocol:
  name: poster
  clients: 3
  mix:
  - 2.0
  - 3.0
  - 5.0
  alpha: 0.5
  labels: null
  partial: 0.1
method:
  name: 2pfl
  reveal_labels: false
  phases:
  - name: Phase 1
    stages:
    - 0
    types:
    - I
    - II
    threshold: null
  - name: Phase 2
    stages:
    - 1
    types:
    - I
    - II
    - III
    threshold: tuned
  - name: Phase 2+
    stages:
    - 2
    types:
    - I
    - II
    - III
    threshold: tuned
recipe:
  name: tuned
  batch_size: 32
  epochs: 2.0
  min_steps: 15
  max_steps: 15
  equal_steps: true
  alone: 4
  learning_rate: 0.05
  decay:
  - - 1.0
    - 0.1
  - - 0.7
    - 0.3
  - - 0.3
    - 0.0
  optimiser:
    momentum: 0.9
    weight_decay: 0.0005
    clip: 3.0
    orthogonal_rate: 0.8
    bfloat16: true
  mixup: 0.4
  augment: true
  strong: 0.5
  scarce: 1.3
  adjust_logits: true
  balance: 0.5
  weighting: classes
  class_bias: true
  unmix: true
  label_share: 0.5
  alternate_from: 2000
  hold_out: 0.1
  back_off: true
  schedule: tuned
  labelling:
    neighbours: 10
    fit_shares: true
    anchor: true
model:
  name: small
  backbone: null
  min_size: null
  target: null
  arguments: {}
rounds:
- 2
- 2
- 2
patience: null
threshold:
  schedule: tuned
  range:
  - 0.2
  - 0.3
  value: null
class_shares: null
participation: 1.0
seed: 0
search: false
out: /study/runs/unfinished-sites
resume: false
report: false
tensorboard: false
engine: local
deployment: /study/federation
device: cpu
workers: null
threads: 1
timeout: 3600.0
quorum: null
grace: 120.0
wait: 900.0
