defaults: [custom, _self_]
name: fixmatch
target: twopfl_flwr.methods.fixmatch.FixMatch
