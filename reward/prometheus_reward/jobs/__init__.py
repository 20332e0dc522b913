"""Long jobs over a user's rows: what each command does with them, and carrying on after a crash."""
