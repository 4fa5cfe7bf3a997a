defaults: [_base, _self_]
source: mnist
rounds: [10, 11, 5]
warp: 0.15
