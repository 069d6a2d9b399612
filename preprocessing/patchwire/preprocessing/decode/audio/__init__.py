"""Sound, from a sound file or from a video."""
