"""The targets of `Images`: boxes, masks and labels that follow their image through a transform."""
