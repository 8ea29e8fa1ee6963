"""The passes that quantize a model or convert it to 16 bits."""
