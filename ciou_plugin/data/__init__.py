"""Reading and checking data sets, and generated images. Imports neither torch nor a host.

Paths of images stay text here: a Path for each of 100,000 files takes a second at every step.
"""
