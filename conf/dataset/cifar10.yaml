defaults: [_base, _self_]
source: cifar10
mirror: true
shift: 0.125
