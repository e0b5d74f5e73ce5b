"""The slow reference for `cross_check`. It reads the fitted numbers, and shares no code with trust or the terms."""
