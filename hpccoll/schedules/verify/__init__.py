"""Proves schedules correct."""
