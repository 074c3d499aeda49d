"""``locate``: finding the layers at which two implementations diverge."""
