"""Linear layers, with the norms, activations and quantisation around them."""
