"""Integrations that each need an extra, and cost nothing until they are imported."""
