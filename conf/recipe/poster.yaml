# @package _global_
# The plain reading of the poster, and nothing more than it takes to train.
threshold: {schedule: linear}
recipe:
  name: poster
  batch_size: 64
  epochs: 1
  min_steps: 50
  max_steps: 100000
  equal_steps: false
  learning_rate: 0.05
  decay: [[1, 1], [1, 1], [0.1, 0.1]]
  optimiser: {momentum: 0.9, weight_decay: 5.0e-4, clip: 5, orthogonal_rate: 0, bfloat16: true}
  mixup: 0.4
  augment: false
  strong: 0
  adjust_logits: false
  weighting: type
  class_bias: false
  label_share: 0
  alternate_from: null
  hold_out: 0
  send_float16: false
  labelling: {neighbours: 0, align: false}
