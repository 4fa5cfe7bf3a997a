defaults: [_base, _self_]
source: sites
root: null
adapt: true
