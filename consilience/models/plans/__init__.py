"""Plans that ask only the sources that are worth their price."""
