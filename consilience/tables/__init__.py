"""Users' table files: reading them as sources, and writing answers back."""
