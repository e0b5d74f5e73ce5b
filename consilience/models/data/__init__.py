"""What goes with the rows: their labels, groups and weights, and the settings given by class or by source."""
