"""Reading and replacing the files that users name."""
