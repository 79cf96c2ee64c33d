"""What generated modules run on: storage, index tables, linear algebra and Gaussian averages, and no diagram.

Shipped and cached modules import it. `generate` copies what a module uses, so that it works alone.
"""
