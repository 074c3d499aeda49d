"""The OpenVINO backend of isoeval."""
