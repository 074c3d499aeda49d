"""Finding where two models diverge.

``verdict`` runs both models as the user would, and picks the worst batch. ``search`` then goes through these steps,
first with the calls of layers as its nodes, and then with the operations in whatever that leaves unexplained:

==========  ====================================  ==========================================
step        calls of layers (``layers``)          operations (``operations``)
==========  ====================================  ==========================================
trace       ``recording.watching``                ``recording.tracing``
pair        ``pairs`` by names and weights,       ``matching``, by values
            ``steps`` by the step of a loop
replay      ``replay``                            ``blame``
explain     ``inspection``                        ``patterns``
==========  ====================================  ==========================================

A model file or a recording has no layers to intercept, so the whole of it goes to the second column. ``effects`` drops
the differences that do not reach the outputs, and ranks a quantised model's. ``backward``, ``taps``, ``updates`` and
``training`` do the same for gradients.
"""
