"""``compare_lm``: whether a converted, quantised or served language model still is its original."""
