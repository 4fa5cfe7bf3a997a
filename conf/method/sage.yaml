defaults: [custom, _self_]
name: sage
target: twopfl_flwr.methods.sage.SAGE
