"""The processes and threads that run jobs."""
