"""Selection of groups of columns, on the collapsed kernel."""
