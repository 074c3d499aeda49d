"""Running a model and recording the inputs and outputs of its layers."""
