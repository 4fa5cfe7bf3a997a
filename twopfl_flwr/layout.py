"""The names of the files in a run's folder."""

CONFIG = "config.yaml"
ROUNDS = "rounds.jsonl"
REPLIES = "replies.jsonl"  # What a deployment's server received.
CHECKPOINT = "checkpoint.safetensors"
MODEL = "model.safetensors"
CARD = "model-card.md"
RESULT = "result.json"
MEMORY = ".memory"  # What the clients carry between the rounds of an unfinished run.
PRIVACY = "privacy"  # In a site's folder: the budget spent, and the sums unmasked.
NAME = ".name"  # Under which the sites know the run.
TRAINED_ON = ".trained-on"  # Beside a site's copy of the model: the path of its images.
SITES = "sites"  # What each simulated site keeps, in a folder of its own.
LOG = "log.txt"  # Of a job that ran beside others.
SUGGESTIONS = "suggested-labels.csv"
REPORT, EXPORTS = "report.html", "figures"
