"""The evaluation loop, which runs a model over a data source."""
