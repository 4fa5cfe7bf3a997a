"""The names of the files in a run's folder."""

CONFIG = "config.yaml"
ROUNDS = "rounds.jsonl"
CHECKPOINT = "checkpoint.safetensors"
MODEL = "model.safetensors"
RESULT = "result.json"
SUGGESTIONS = "suggested-labels.csv"
REPORT, EXPORTS = "report.html", "figures"
