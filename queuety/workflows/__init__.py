"""Workflows: their definitions, the rules that move them, and the functions that control them."""
