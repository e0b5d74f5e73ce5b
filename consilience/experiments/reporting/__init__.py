"""The parts of a report: held-out answers, what they show, and the sections that say it."""
