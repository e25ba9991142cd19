"""What an operator can do. The admin and the command line both call these operations."""
