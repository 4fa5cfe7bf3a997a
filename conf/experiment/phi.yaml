# Tuned φ against linear and fixed ones.
- protocol=scarce search=true threshold.schedule=tuned,linear seed=0,1,2
- protocol=scarce search=true threshold.schedule=fixed threshold.value=0.5,0.7,0.9 seed=0,1,2
