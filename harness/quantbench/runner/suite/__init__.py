"""The suite's cases, one at a time: client.py sends requests.py to worker.py."""
