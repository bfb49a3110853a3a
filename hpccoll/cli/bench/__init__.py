"""`hpccoll bench`: times and checks a collective, in the manner of nccl-tests."""
