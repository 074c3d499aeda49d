"""``locate``: the layers at which two implementations part."""
