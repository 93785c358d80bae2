"""A simulated two-arm tabletop with 14 tasks. It needs no download and no OpenGL."""
