"""What generated modules run on: storage, index tables and linear algebra, and no propagation formula.

Shipped and cached modules import it. `generate` copies what a module uses, so that it works alone.
"""
