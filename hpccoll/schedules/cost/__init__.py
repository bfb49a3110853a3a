"""Predicts how long schedules take."""
