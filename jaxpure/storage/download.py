"""Downloading files into the user's cache. A file is kept only if it is complete and has the right checksum."""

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
    """The folder for downloads and compiled programs. The environment variable `JAXPURE_CACHE` overrides it."""
    if chosen := os.environ.get("JAXPURE_CACHE"):
        return Path(chosen)
    import platformdirs  # With the variable set, a checkout that is not installed runs without it.

    return Path(platformdirs.user_cache_dir("jaxpure"))


@doing("Downloading a file")
def fetch(url: str, sha256_prefix: str) -> Path:
    """Return the cached copy of a file, downloading it if needed. Its SHA-256 must start with the given digits."""
    path = cache_folder() / "downloads" / url.rsplit("/", 1)[1]
    if path.is_file() and files.sha256(path).startswith(sha256_prefix):
        return path
    advice = f"Download the file manually and save it as {path}."
    with files.atomic(path) as partial:
        try:
            with urllib.request.urlopen(url, timeout=30) as response, partial.open("wb") as target:
                shutil.copyfileobj(response, target)
        except (OSError, http.client.HTTPException) as error:
            if isinstance(error, urllib.error.HTTPError):
                error.close()  # It is also the open response.
            raise RunError(f"Could not download {url} ({error}). {advice}") from None
        if not files.sha256(partial).startswith(sha256_prefix):
            raise RunError(f"The file downloaded from {url} does not have the published SHA-256 checksum. {advice}")
    return path
