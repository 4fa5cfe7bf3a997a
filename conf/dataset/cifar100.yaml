defaults: [_base, _self_]
source: cifar100
mirror: true
shift: 0.125
