"""What a site lets out: its policy, and the record of what has left."""
