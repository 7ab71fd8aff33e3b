"""Taking a case through its checks and its timer, in a worker process."""
