"""Read-only queries for the people who operate workflows."""
