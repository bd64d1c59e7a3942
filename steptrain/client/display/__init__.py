"""Progress, tables and values, formatted for people."""
