"""Reading the on-disk layouts of quantization libraries into the formats."""
