"""The kinds of source, each of which turns raw readings into reports."""
