"""Choosing a solver: looking up, estimating, measuring, verifying and tuning."""

from faltung.finder.ahead import compiled_ahead
from faltung.finder.find import Request, find, library_measures
from faltung.finder.lookup import candidates, immediate
from faltung.finder.ranking import Ranking, Solution

__all__ = ["Ranking", "Request", "Solution", "candidates", "compiled_ahead", "find", "immediate", "library_measures"]
