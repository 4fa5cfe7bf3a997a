defaults: [_base, _self_]
source: digits
warp: 0.1
