# From heavily skewed clients to alike ones.
- protocol.alpha=0.1,0.5,2,100 method=2pfl,labels-only seed=0,1,2
