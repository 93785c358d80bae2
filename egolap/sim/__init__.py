"""A simulated two-arm tabletop, which makes demonstrations without a download or OpenGL."""
