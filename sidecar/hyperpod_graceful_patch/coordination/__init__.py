"""Ties the history, the links and the processes together. Callers hold the supervisor's lock."""
