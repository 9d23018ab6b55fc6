"""A MkDocs hook that copies the files outside docs/ that the pages link to into the site's folder repository/.

The same links then work in the built manual and in the plain Markdown.
"""

import re
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files, InclusionLevel

_ROOT = Path(__file__).parents[2]
_OUTSIDE_LINK = re.compile(r"\]\(\.\./([^)#]+)")


def _file(config: Any, path: Path, content: str | bytes) -> File:
    place = f"repository/{path.relative_to(_ROOT).as_posix()}"
    return File.generated(config, place, content=content, inclusion=InclusionLevel.NOT_IN_NAV)


def _listing(folder: Path, paths: list[Path]) -> str:
    names = (path.relative_to(folder).as_posix() for path in paths)
    return f"# {folder.relative_to(_ROOT).as_posix()}\n\n" + "\n".join(f"- [{name}]({name})" for name in names)


def on_files(files: Files, config: Any) -> Files:
    """Add each linked file. A linked folder gets all its files, and a page that lists them."""
    texts = [page.content_string for page in files.documentation_pages()]
    paths: set[Path] = set()
    for linked in {_ROOT / target for text in texts for target in _OUTSIDE_LINK.findall(text)}:
        if linked.is_dir():
            inside = sorted(path for path in linked.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
            files.append(_file(config, linked / "index.md", _listing(linked, inside)))
            paths.update(inside)
        elif linked.exists():  # MkDocs reports a link to a file that is missing.
            paths.add(linked)
    for path in paths:
        files.append(_file(config, path, path.read_bytes()))
    return files


def _inside_site(link: re.Match[str]) -> str:
    return f"](repository/{link[1]}" + "/index.md" * (_ROOT / link[1]).is_dir()


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    """Point the links that cross the edge of docs/ at the files' places in the site."""
    if page.file.src_uri.startswith("repository/"):
        return markdown.replace("](docs/", "](../")
    return _OUTSIDE_LINK.sub(_inside_site, markdown)
