"""Read users' table files as sources, and write the answers back."""
