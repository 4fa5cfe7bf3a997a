# @package _global_
threshold: {schedule: tuned}
recipe:
  name: tuned
  batch_size: 64
  epochs: 2
  min_steps: 25
  max_steps: 70
  equal_steps: true
  learning_rate: 0.05
  decay: [[1, 0.1], [0.7, 0.3], [0.3, 0]]
  optimiser: {momentum: 0.9, weight_decay: 5.0e-4, clip: 3, orthogonal_rate: 0.8, bfloat16: true}
  mixup: 0.4
  augment: true
  strong: 0.5
  adjust_logits: true
  weighting: classes
  class_bias: true
  label_share: 0.35
  alternate_from: 2000
  hold_out: 0.1
  send_float16: true
  labelling: {neighbours: 10, align: null}  # null: true, except under model=pretrained.
