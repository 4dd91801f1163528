"""The lexer, parser and AST of the expression language."""
