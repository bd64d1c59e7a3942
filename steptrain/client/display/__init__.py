"""Progress, tables and values, as a person reads them."""
