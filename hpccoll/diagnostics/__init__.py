"""Finds out what is wrong or slow: fingerprints, the watchdog and traces."""
