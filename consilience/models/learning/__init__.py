"""Everything that fits: from held-out reports to tables and trust."""
