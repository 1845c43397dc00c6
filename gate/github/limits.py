"""GitHub's limits and names. Sizes are in UTF-8 bytes, which is how it counts a check's summary."""

API_URL = "https://api.github.com"
API_VERSION = "2022-11-28"  # supported until 2028-03-10
CHECK_NAME = "gate"
ACTIONS_APP = "github-actions"  # the App to which a workflow's token belongs

MAX_BODY_BYTES = 65_000  # of a comment or a check's summary; GitHub refuses more than 65,535
MAX_TITLE_CHARS = 250
MAX_DESCRIPTION_CHARS = 140  # of a commit status, which also refuses characters beyond U+FFFF
PAGE_SIZE = 100
MAX_PAGES = 100
SECONDARY_WAIT_S = 60.0  # when a rate limit names no time
