"""One job: its folder, its progress and its scores."""
