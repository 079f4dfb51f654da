"""Projections, proximal operators and closed forms.

A constraint that holds with equality is held tight in the derivative, as in `qp`.
"""
