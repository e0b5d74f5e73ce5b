"""The fitted numbers, and the step from reports to messages. Nothing here learns."""
