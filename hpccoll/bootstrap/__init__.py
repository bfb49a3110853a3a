"""Makes and ends groups and jobs."""
