"""NUTS and its adaptation."""
