"""The read-only queries behind the admin, the command line and the metrics."""
