"""Settings for the downloads of the workers that a run starts. tensorstore reads them only from the environment."""

TRANSFERS = {"TENSORSTORE_CURL_LOW_SPEED_TIME_SECONDS": "30"}
"""A transfer that has stalled for so long is tried again. The user's own value wins."""
