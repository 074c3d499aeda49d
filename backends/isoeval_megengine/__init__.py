"""The MegEngine Lite backend of isoeval."""
