"""Identity documents: finding the page, detecting what is on it, and measuring that."""
