"""Giving a ViT fewer tokens, where only its pooled output is read: by a smaller image, and by merging tokens."""

from dataclasses import dataclass

MIN_PATCHES_TO_REDUCE = 196  # with fewer, each patch holds too much of the image for `fast` to touch it


@dataclass(frozen=True)
class TokenReduction:
    """Sizes are whole percentages, so that PyTorch and the graphs arrive at the same numbers of tokens."""

    side_percent: int = 100  # the image shrinks to this percentage of its rows and columns of patches
    early_percent: int = 0  # of the remaining patches, merged at 30% of the depth
    late_percent: int = 0  # of the patches that then remain, merged at 60% of the depth; at most 50
    min_patches: int = 16  # an image with fewer is left as it is

    def reduce_side(self, num_patches: int) -> int:
        """The number of patches along one side of the shrunk image, rounded up."""
        return (num_patches * self.side_percent + 99) // 100

    def merge_percents(self, depth: int) -> list[int]:
        """The percentage of its patch tokens that each block merges away. The last block merges none."""
        percents = [0] * depth
        if depth >= 2:
            for relative_depth, percent in ((0.3, self.early_percent), (0.6, self.late_percent)):
                index = min(int(relative_depth * depth), depth - 2)
                percents[index] = max(percents[index], percent)
        return percents

    @property
    def merges(self) -> bool:
        return self.early_percent > 0 or self.late_percent > 0

    def describe(self) -> str:
        """The end of a sentence that says what the model sees."""
        parts = []
        if self.side_percent < 100:
            parts.append(f"images shrunk to {self.side_percent}% of their sides")
        if self.merges:
            kept_percent = (100 - self.early_percent) * (100 - self.late_percent) // 100
            parts.append(f"{100 - kept_percent}% of the tokens merged")
        return f", with {' and '.join(parts)}" if parts else ""


NO_REDUCTION = TokenReduction()
# Chosen on COCO photos with ViT-B/16. It merges 45% of the patches. Merging in every block costs more to run.
DEFAULT_MERGING = TokenReduction(early_percent=20, late_percent=31)
