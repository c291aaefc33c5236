"""The versioned record, the run folder, and reading other people's DOT files."""
