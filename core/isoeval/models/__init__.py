"""Models from any source, behind one interface."""
