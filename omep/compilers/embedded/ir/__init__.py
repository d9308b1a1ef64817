"""The loop IR: scalar expressions over strided views, and the steps that run them."""
