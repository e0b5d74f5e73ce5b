"""Learn the sources' tables and the trust from held-out reports."""
