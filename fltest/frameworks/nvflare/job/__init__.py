"""A user's NVFlare job, run on NVFlare's simulator with a recorder added to the server and to each site."""
