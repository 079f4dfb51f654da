"""Minimise a user's function. A method is a step; `driver` runs it and gives the verdict."""
