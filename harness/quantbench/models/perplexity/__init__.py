"""`quantbench perplexity`: a running server, scored on the text and windows of `choose`."""
