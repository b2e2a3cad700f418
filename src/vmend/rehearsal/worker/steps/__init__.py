"""One file for each step of the start-up. `start_up.STEPS` lists them in order."""
