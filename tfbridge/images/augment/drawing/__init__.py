"""The part of `Images` that all backends share: making a transform's random choices.

    transform --read once--> code --drawn for each image--> operations --backend--> pixels

Code is a small program that says which choices there are. To draw is to run it with an image's
random numbers. That needs only the image's size, so the area to decode is known before any pixel.
"""
