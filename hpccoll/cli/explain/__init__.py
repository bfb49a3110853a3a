"""`hpccoll explain`: ranks the algorithms by predicted time, for a machine of any size."""
