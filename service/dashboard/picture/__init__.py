"""The picture of an artifact's kernels, which templates/picture.html turns into HTML.

The artifact's outline is read, `dataflow` works out which step feeds which, and `layout` arranges the steps in rows.
"""

from hlokiln.errors import NewerArtifact
from hlokiln.format import outline
from hlokiln.runtime.artifact import Artifact
from service.dashboard.picture import layout, released_listing


def draw(artifact: Artifact) -> layout.Picture | None:
    """Return the artifact's picture, or None if its outline has a version that only a later release can read."""
    if not any(section["name"] == "outline.zst" for section in artifact.manifest["sections"]):
        return layout.arrange(released_listing.to_outline(artifact.text("optimized-hlo")))
    try:
        return layout.arrange(outline.decode(artifact.text("outline")))
    except NewerArtifact:
        return None
