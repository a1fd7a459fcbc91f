"""Training, testing and detecting, the same way for either host, with their work folders and processes."""
