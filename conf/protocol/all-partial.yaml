# @package _global_
defaults: [poster@protocol, _self_]
protocol:
  name: all-partial
  clients: 20
  mix: [0, 1, 0]
  alpha: 0.1
  partial: 0.1
participation: 0.4
