"""The distributions of inputs, and designs that are drawn from them."""
