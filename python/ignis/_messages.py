"""What receives take and give, beside buffers."""

import dataclasses
import enum
from typing import Final, TypeAlias


class AnyTag(enum.Enum):
    """It is no number, so that a miscalculated tag is refused rather than taken for it."""

    ANY_TAG = enum.auto()

    def __repr__(self) -> str:
        return "ignis.ANY_TAG"


#: In place of a receive's or a probe's tag, it matches every tag.
ANY_TAG: Final = AnyTag.ANY_TAG
Tag: TypeAlias = int | AnyTag


@dataclasses.dataclass(frozen=True, slots=True)
class Received:
    """The message that a receive took, or that a probe found."""

    source: int
    tag: int
    #: How many elements it has. A probe counts a structure of 1 KiB or more in bytes.
    count: int
    bytes: int
