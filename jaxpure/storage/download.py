"""Downloads into the user's cache: whole and checksummed, or not at all."""

import http.client
import os
import shutil
import urllib.error
import urllib.request
from pathlib import Path

from jaxpure.activity import doing
from jaxpure.errors import RunError
from jaxpure.storage import files


def cache_folder() -> Path:
    """Where downloads and compiled programs are kept; `JAXPURE_CACHE` overrides it."""
    if chosen := os.environ.get("JAXPURE_CACHE"):
        return Path(chosen)
    import platformdirs  # With the variable set, a checkout that is not installed runs without it.

    return Path(platformdirs.user_cache_dir("jaxpure"))


@doing("Downloading a file")
def fetch(url: str, sha256_prefix: str) -> Path:
    """The cached copy of a file whose SHA-256 starts with the given digits."""
    path = cache_folder() / "downloads" / url.rsplit("/", 1)[1]
    if path.is_file() and files.sha256(path).startswith(sha256_prefix):
        return path
    advice = f"Get it by other means and save it as {path}."
    with files.atomic(path) as partial:
        try:
            with urllib.request.urlopen(url, timeout=30) as response, partial.open("wb") as target:
                shutil.copyfileobj(response, target)
        except (OSError, http.client.HTTPException) as error:
            if isinstance(error, urllib.error.HTTPError):
                error.close()  # It is also the open response.
            raise RunError(f"Could not download {url} ({error}). {advice}") from None
        if not files.sha256(partial).startswith(sha256_prefix):
            raise RunError(f"The download of {url} is not the published file: its SHA-256 differs. {advice}")
    return path
