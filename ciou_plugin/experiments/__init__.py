"""Training, testing, comparing and tuning, for any host."""
