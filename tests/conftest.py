import os

# Tests neither use nor fill the user's cache. Those of the cache give it a folder of their own.
os.environ["PLAIT_CACHE_DIR"] = ""
