"""What all backends share of `Images`: a transform as code, and drawing operations from it.

    transform --read once--> code --drawn for each image--> operations --backend--> pixels

Drawing needs only an image's size, so the part to decode is known before any pixel is.
"""
