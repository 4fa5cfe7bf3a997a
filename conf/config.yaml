# Every default stands here or in a group below; docs/configuration.md explains each key.
defaults:
  - _self_  # First, so that a protocol can set `participation`.
  - dataset: digits
  - protocol: poster
  - method: 2pfl
  - recipe: tuned
  - model: auto

init: null
rounds: ${dataset.rounds}
patience: null
threshold:
  range: ${dataset.threshold_range}
  value: null
class_shares: null
operating_point: {positive: null, sensitivity: null, specificity: null}
compare: false
privacy: {secure_aggregation: null, epsilon: null, delta: 1.0e-5}
participation: 1.0
seed: 0
search: false

out: null
resume: false
report: true
tensorboard: false
engine: local
deployment: federation
device: auto
workers: null
threads: 1
timeout: 3600
quorum: null
grace: 120
wait: 900

hydra:
  output_subdir: null
  job_logging: {version: 1, disable_existing_loggers: false}
