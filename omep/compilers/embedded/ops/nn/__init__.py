"""The layers of neural networks, other than convolutions."""
