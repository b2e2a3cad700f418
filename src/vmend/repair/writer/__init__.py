"""Write an edited checkpoint to its folder, whole or not at all."""
