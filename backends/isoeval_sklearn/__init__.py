"""The plugin that evaluates scikit-learn estimators and pipelines."""
