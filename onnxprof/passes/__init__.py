"""Graph rewrites and quantization: a model goes in, and a changed model comes out."""
