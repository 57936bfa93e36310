"""The source and the decoder whose samples are the frames of episodes."""
