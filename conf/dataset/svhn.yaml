defaults: [_base, _self_]
source: svhn
mirror: false
shift: 0.125
