defaults: [poster, _self_]
name: half-percent
mix: [2, 2, 6]
alpha: 0.1
labels: 0.005
