defaults: [_base, _self_]
source: files
root: null
