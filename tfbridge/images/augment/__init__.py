"""The `Images` recipe: reading a transform, drawing its parameters, and executing it."""
