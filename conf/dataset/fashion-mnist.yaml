defaults: [_base, _self_]
source: fashion-mnist
threshold_range: [0.5, 0.7]
mirror: true
shift: 0.05
