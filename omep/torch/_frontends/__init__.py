"""Ways in besides ``torch.compile``: the module wrapper, the factory and the interceptor."""
