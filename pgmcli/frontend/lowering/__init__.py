"""Lowers the AST to the IR."""
