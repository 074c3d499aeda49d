"""Evaluate a model on any framework, count every sample once, and check that two implementations agree.

What is importable from here, and from ``isoeval.plugin_api``, is public. Everything else is private.
"""

import lazy_loader as _lazy

# Each name of __init__.pyi is imported when it is first used, so that a command pays only for what it runs.
__getattr__, __dir__, __all__ = _lazy.attach_stub(__name__, __file__)
