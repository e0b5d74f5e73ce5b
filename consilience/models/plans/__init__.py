"""Cost-sensitive sequential feature acquisition: plans that ask only the sources that are worth their price."""
