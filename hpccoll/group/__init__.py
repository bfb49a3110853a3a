"""Process groups: what users call, and how a call becomes a program for the engine."""
