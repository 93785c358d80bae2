"""Model dimensions and text conventions. The defaults are the paper's."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from egolap.config.base import Settings

CHUNK_STEPS = 30  # one second
ARM_ACTION = 7  # translation, Euler angles, gripper
ARM_STATE = 10  # position, 6-D rotation, gripper
ACTION_SIZE = 2 * ARM_ACTION
STATE_SIZE = 2 * ARM_STATE
STEM_SIZE = 4  # pixels

Row = tuple[float, float, float, float]
Width = Annotated[float, Field(gt=0, le=1)]


class FoveaConfig(Settings):
    """Replaces a fixed base camera's image by four views around the tool, in a 2 × 2 grid."""

    projection: tuple[Row, Row, Row]
    """The camera matrix: from the first arm's position (x, y, z, 1) to fractions of the image's width and height."""
    widths: tuple[Width, Width, Width, Width] = (0.125, 0.25, 0.5, 1.0)
    """Of the views, as fractions of the image."""


class VisionConfig(Settings):
    image_size: PositiveInt = 224
    """Side of the square that images are letterboxed to."""
    patch_size: PositiveInt = 14
    layers: PositiveInt = 27
    width: PositiveInt = 1152
    mlp_width: PositiveInt = 4304
    heads: PositiveInt = 16
    keypoints: NonNegativeInt = 0
    """Further tokens for each image, each saying where a learnt colour is. A small model learns to see much sooner."""
    stem_width: NonNegativeInt = 0
    """If positive, each 4 × 4 pixels first pass through a layer of this width, which finds small things more easily."""
    state_token: bool = False
    """Give the state as one learnt token before the images, in place of its 256 bins in the prompt."""
    fovea: FoveaConfig | None = None
    """Look around the tool. Things then appear where they are relative to it, which few demonstrations can teach.

    `fovea.projection` is the base camera's 3 × 4 matrix, from the first arm's position to fractions of the image across
    and down. `fovea.widths` are the four views' widths, as such fractions."""

    @property
    def patches(self) -> int:
        return (self.image_size // self.patch_size) ** 2

    @property
    def is_siglip(self) -> bool:
        """Whether other libraries have this encoder."""
        return not (self.keypoints or self.stem_width or self.state_token or self.fovea)

    def tokens(self, cameras: int) -> int:
        """Counts the tokens that come before the prompt."""
        return self.state_token + cameras * (self.patches + self.keypoints)

    @model_validator(mode="after")
    def _divides(self) -> Self:
        if self.image_size % self.patch_size or self.width % self.heads:
            raise ValueError("patch_size must divide image_size, and heads must divide width")
        if self.stem_width and self.patch_size % STEM_SIZE:
            raise ValueError(f"a stem needs a patch_size that is a multiple of {STEM_SIZE}")
        if self.fovea and self.image_size % 2:
            raise ValueError("a fovea needs an even image_size")
        return self


class TrunkConfig(Settings):
    layers: PositiveInt = 18
    """Also the expert's depth. The expert shares the head counts and head size too."""
    width: PositiveInt = 2048
    mlp_width: PositiveInt = 16384
    heads: PositiveInt = 8
    kv_heads: PositiveInt = 1
    head_size: PositiveInt = 256
    vocabulary: PositiveInt = 257_152
    """For a model trained from scratch, the most tokens that its fitted tokenizer may have."""

    @model_validator(mode="after")
    def _divides(self) -> Self:
        if self.heads % self.kv_heads or self.head_size % 2:
            raise ValueError("kv_heads must divide heads, and head_size must be even")
        return self


class ExpertConfig(Settings):
    width: PositiveInt = 1024
    mlp_width: PositiveInt = 4096
    steps: PositiveInt = CHUNK_STEPS
    """Rows in an action chunk. Training spreads them evenly over one second."""
    size: PositiveInt = ACTION_SIZE
    """Columns in an action chunk. Each arm takes seven."""
    row_scaling: NonNegativeFloat = 0
    """The motion up to t seconds is learnt divided by t to this power, so that the first rows count as the last do."""
    denoising_steps: PositiveInt = 10
    """Euler steps from noise to a chunk."""
    noise: NonNegativeFloat = 1.0
    """The scale of the noise from which a served chunk starts. 0 gives one central chunk, and not a random draw."""

    @property
    def chunk(self) -> tuple[int, int]:
        return self.steps, self.size

    @model_validator(mode="after")
    def _even(self) -> Self:
        if self.width % 2:
            raise ValueError("width must be even")
        return self


class ModelConfig(Settings):
    vision: VisionConfig = VisionConfig()
    trunk: TrunkConfig = TrunkConfig()
    expert: ExpertConfig = ExpertConfig()


class Conventions(Settings):
    """How motion becomes text. A checkpoint keeps the conventions that it was trained with."""

    translation_step_cm: PositiveFloat = 1.0
    rotation_step_deg: PositiveFloat = 5.0
    maintain_gripper: bool = False
    """Write `maintain gripper` when the gripper does not change."""
    action_marker: str = "Action:"
    reason_marker: str = "Reason:"
    """With both markers empty, as in LAP, the action follows the prompt directly and there are no rationales."""
    prompt: Literal["lap", "pi05", "pi0"] = "lap"
    """The prompt's wording. The last two are openpi's, with and without the state, and ask for no language action."""

    @model_validator(mode="after")
    def _distinct(self) -> Self:
        markers = {self.action_marker, self.reason_marker}
        if markers != {""} and (len(markers) < 2 or not all(map(str.strip, markers))):
            raise ValueError("action_marker and reason_marker must be two different, non-blank texts, or both empty")
        return self
