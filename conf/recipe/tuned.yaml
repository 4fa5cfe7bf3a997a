name: tuned
batch_size: 64
epochs: 1
min_steps: 25
max_steps: 200
learning_rate: 0.05
decay: [1, 1, 0.4, 0]
optimiser: {momentum: 0.9, weight_decay: 5.0e-4, clip: 3, orthogonal_rate: 0.8}
mixup: 0.1
augment: true
strong: 0.5
adjust_logits: true
balance: 0
weighting: images
label_share: 0.3
alternate: true
hold_out: 0
schedule: linear
labelling: {mirror_view: true, neighbours: 10, fit_shares: true, temperature: 0.5}
