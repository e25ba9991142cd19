"""The public functions that change what has been dispatched."""
