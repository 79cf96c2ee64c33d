"""Support code that is copied into generated modules, so that each works on its own.

It holds storage, index tables and linear algebra, and no propagation formula. Nothing imports these files to run
them: `codegen.bundle` reads their text.
"""
