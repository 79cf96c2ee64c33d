"""Drawings of graphs: Sketch -> positions -> Picture -> SVG, TikZ or PDF. Nothing here knows of cumulants."""
