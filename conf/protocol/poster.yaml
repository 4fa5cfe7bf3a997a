name: poster
clients: 10
mix: [2, 3, 5]
alpha: 0.5
labels: null
partial: 0.1
