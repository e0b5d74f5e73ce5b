"""The parts of an evaluation report: out-of-fold predictions, their analysis, and the text and tables that show it."""
