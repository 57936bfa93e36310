"""`Clips`: the recipe for videos whose frames are stored as images."""
