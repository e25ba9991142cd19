"""The kinds of step. To add one, write a class here and a builder method that appends it."""
