"""A fitted model in other libraries. Each is imported only when it is asked for."""
