defaults: [_base, _self_]
source: emnist
name: digits
rounds: [10, 10, 8]
warp: 0.15
