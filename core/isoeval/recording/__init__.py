"""Running a model and noting what goes into and comes out of its layers."""
