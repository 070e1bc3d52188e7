"""Makes pages of the README and CONTRIBUTING.md, which lie outside this folder."""

from pathlib import Path

from mkdocs.structure.files import File


def on_files(files, config):
    for source, page in (("README.md", "index.md"), ("CONTRIBUTING.md", "CONTRIBUTING.md")):
        files.append(File.generated(config, page, content=(Path(__file__).parents[1] / source).read_text("utf-8")))


def on_page_markdown(markdown, **_):
    return markdown.replace("](docs/", "](").replace("](../CONTRIBUTING.md", "](CONTRIBUTING.md")
