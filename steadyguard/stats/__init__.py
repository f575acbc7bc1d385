"""Scores and their measures, intervals, the verdict, a judge's agreement with people, and the papers' numbers."""
