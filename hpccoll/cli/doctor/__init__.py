"""`hpccoll doctor`: checks the installation and the launch, and says how to mend them."""
