"""What a model is: its config, its family, its files, and the layouts that writers store weights in."""
