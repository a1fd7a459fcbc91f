"""Reading and checking data sets, and generated images. Imports neither torch nor a host."""
