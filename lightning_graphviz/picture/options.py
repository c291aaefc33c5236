"""What a user can ask of a picture."""

from dataclasses import dataclass

from ..values.errors import GraphError, require_count, require_flag

COLORS = ("kind", "gradient", "memory")
DEFAULT_BOXES = 60  # about what a reader takes in
DEFAULT_PIXELS = 3200  # on the longer side: room for a column of most of those boxes
_MOST_PIXELS = 32000  # just under the side at which Graphviz shrinks a bitmap
MOST_BOXES = 400  # past this, a layout is slow and no longer readable


@dataclass(frozen=True)
class PictureOptions:
    module: str | None = None
    depth: int | None = None
    max_boxes: int | None = None
    complete: bool = False
    color: str = "kind"

    def __post_init__(self) -> None:
        if self.module is not None and not isinstance(self.module, str):
            raise GraphError(f"module must be a module's path, such as 'encoder.0', not {self.module!r}")
        require_count("depth", self.depth)
        require_count("max_boxes", self.max_boxes)
        require_flag("complete", self.complete)
        if self.color not in COLORS:
            raise GraphError(f"color must be one of {', '.join(COLORS)}, not {self.color!r}")
        if self.complete and (self.depth or self.max_boxes or self.color != "kind"):
            raise GraphError("complete draws every node in torchviz's look, so it takes no depth, max_boxes or color")

    @property
    def boxes(self) -> int:
        return self.max_boxes or (MOST_BOXES if self.depth else DEFAULT_BOXES)

    @property
    def pixels(self) -> int:
        """The longer side. Each box past the default budget adds twice the room, as its edges need more too."""
        grown = DEFAULT_PIXELS * self.boxes // DEFAULT_BOXES * 2 - DEFAULT_PIXELS
        return min(_MOST_PIXELS, max(DEFAULT_PIXELS, grown))
