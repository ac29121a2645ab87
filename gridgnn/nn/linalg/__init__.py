"""Linear algebra on masked graph Laplacians, for many scenarios at once.

Edges are `ends [2, edges]`, and each counts once: a list of both directions carries half the weight on each.
"""
