"""`hpccoll tune`: measures which choices are fastest here, and writes a tuning file."""
