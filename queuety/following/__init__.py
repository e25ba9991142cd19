"""Waiting for the end of a run, and following its stream."""
