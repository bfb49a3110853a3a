"""Checks each kind of call, and turns it into work for the runtime."""
