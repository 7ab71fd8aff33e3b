"""`quantbench choose`: which format to serve, by accuracy, speed and capacity. pipeline.py has the steps.

A candidate is a format, or a file that was quantized elsewhere. A recipe is one way to run it, with a method for each
linear layer. A row is a recipe's figures.
"""
