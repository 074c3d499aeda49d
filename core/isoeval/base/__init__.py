"""What everything else stands on, and what knows no backend: errors, trees, host arrays and columns."""
