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
PAD, EOS, BOS = 0, 1, 2  # in PaliGemma, and in a fitted tokenizer
FEATURE = -1  # in `VisionConfig.template`, in place of a token id

Row = tuple[float, float, float, float]
Width = Annotated[float, Field(gt=0, le=1)]
TokenIds = tuple[NonNegativeInt, ...]
Activation = Literal["gelu", "silu"]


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
    pixel_shuffle: PositiveInt = 1
    """The side of the squares of patches that are joined into one token."""
    projector_bias: bool = True
    opening: TokenIds = ()
    """The chat template's tokens before all images."""
    before_image: TokenIds = ()
    after_image: TokenIds = ()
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
    def image_tokens(self) -> int:
        """The tokens that the encoder gives for one image."""
        return self.patches // self.pixel_shuffle**2 + self.keypoints

    @property
    def is_siglip(self) -> bool:
        """Whether other libraries have this encoder."""
        return not (self.keypoints or self.stem_width or self.state_token or self.fovea)

    def template(self, cameras: int) -> list[int]:
        """Lists what comes before the prompt: the chat template's token ids, and `FEATURE` for state and images."""
        image = [*self.before_image, *[FEATURE] * self.image_tokens, *self.after_image]
        return [*self.opening, *[FEATURE] * self.state_token, *image * cameras]

    def tokens(self, cameras: int) -> int:
        """Counts the tokens that come before the prompt."""
        return len(self.template(cameras))

    @model_validator(mode="after")
    def _divides(self) -> Self:
        if self.image_size % (self.patch_size * self.pixel_shuffle) or self.width % self.heads:
            raise ValueError("patch_size × pixel_shuffle must divide image_size, and heads must divide width")
        if self.keypoints and self.pixel_shuffle > 1:
            raise ValueError("keypoints need pixel_shuffle=1")
        if self.stem_width and self.patch_size % STEM_SIZE:
            raise ValueError(f"a stem needs a patch_size that is a multiple of {STEM_SIZE}")
        if self.fovea and self.image_size % 2:
            raise ValueError("a fovea needs an even image_size")
        return self


class TrunkConfig(Settings):
    """The language model. The defaults are Gemma's; `egolap import` reads another family's from its files."""

    layers: PositiveInt = 18
    """Also the expert's depth. The expert shares the head counts and head size too."""
    width: PositiveInt = 2048
    mlp_width: PositiveInt = 16384
    heads: PositiveInt = 8
    kv_heads: PositiveInt = 1
    head_size: PositiveInt = 256
    vocabulary: PositiveInt = 257_152
    """For a model trained from scratch, the most tokens that its fitted tokenizer may have."""
    activation: Activation = "gelu"
    """Of the feed-forward layer's gate."""
    norm_offset: float = 1.0
    """RMSNorm's gain is its weight plus this."""
    norm_epsilon: PositiveFloat = 1e-6
    rope_base: PositiveFloat = 10_000.0
    scale_embeddings: bool = True
    """Multiply token embeddings by √width."""
    tied_head: bool = True
    """Whether the output head is the embedding table."""
    causal_prefix: bool = False
    """If not, all tokens of the images and the prompt attend to each other."""
    before_prompt: TokenIds = (BOS,)
    """The chat template's tokens between the images and the prompt."""
    after_prompt: TokenIds = ()
    eos: NonNegativeInt = EOS
    """The token that ends a completion."""

    @property
    def is_gemma(self) -> bool:
        """Whether it differs from the defaults only in its sizes."""
        sizes = {"layers", "width", "mlp_width", "heads", "kv_heads", "head_size", "vocabulary"}
        return self.model_dump(exclude=sizes) == TrunkConfig().model_dump(exclude=sizes)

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


class AdaptConfig(Settings):
    """How pre-training changes a released vision-language model. 0 keeps what it has."""

    layers: NonNegativeInt = 0
    """Keep only so many of the trunk's first layers."""
    vision_layers: NonNegativeInt = 0
    """And of the vision encoder's. Early layers say more about where things are, and later ones about what they are."""
    image_size: NonNegativeInt = 0
    """Give the encoder a smaller image, with a subset of its learnt positions."""
    vocabulary: NonNegativeInt = 0
    """Keep only so many tokens: those of the grammar and the data, and then the commonest. Any text still encodes."""
    state_token: bool = False
    """Add `model.vision.state_token`, which shortens the prompt by about 40 tokens for each arm."""

    def applied_to(self, model: ModelConfig) -> ModelConfig:
        """Returns the dimensions of `model` once it is adapted. Nothing grows."""
        fields = model.model_dump()
        limits = {
            "trunk": {"layers": self.layers, "vocabulary": self.vocabulary},
            "vision": {"layers": self.vision_layers, "image_size": self.image_size},
        }
        for part, sizes in limits.items():
            fields[part] |= {key: min(size, fields[part][key]) for key, size in sizes.items() if size}
        fields["vision"]["state_token"] |= self.state_token
        return ModelConfig.parse(fields, "adapt")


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
