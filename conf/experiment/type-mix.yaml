# From few labelled clients to many.
- protocol.mix=[1,0,9],[0,5,5],[2,3,5],[5,3,2] method=2pfl,labels-only seed=0,1,2
