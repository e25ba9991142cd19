"""A small project that uses queuety. `make demo` runs it."""
