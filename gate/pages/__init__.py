"""The pages that the server shows and `gate site` writes. contents.py lists them."""
