"""What the annotating model is asked, and what its replies become."""

from typing import Annotated, Any, NamedTuple

import numpy as np
import simplejpeg
from pydantic import BaseModel, Field

from egolap.data.dataset import Sample
from egolap.language import grounding, prompt

Words = Annotated[str, Field(min_length=1)]
GRID = 1000  # on which vision-language models are taught to give boxes
MAX_OBJECTS = 8
# An endpoint that decodes under a schema keeps only to the bounds that it is told.
TEXT = {"type": "string"}
COORDINATE = {"type": "integer", "minimum": 0, "maximum": GRID}


class Rationale(BaseModel, str_strip_whitespace=True):
    """A reply that says what the images show, and why the command suits that."""

    seen: str
    rationale: Words

    def texts(self, sample: Sample) -> tuple[str, str]:
        """Returns the texts to store, in the order of the question's fields."""
        return self.seen, self.rationale


class Box(BaseModel, str_strip_whitespace=True):
    """An object's name, and its y_min, x_min, y_max and x_max from 0 to `GRID`."""

    name: Words
    box: Annotated[list[Annotated[float, Field(ge=0, le=GRID)]], Field(min_length=4, max_length=4)]


class Grounding(BaseModel, str_strip_whitespace=True):
    """A reply that names the subtask under way, and boxes the objects that matter."""

    subtask: Words
    objects: list[Box]

    def texts(self, sample: Sample) -> tuple[str, str]:
        """Returns the texts to store: the boxes as location tokens, and the subtask."""
        height, width, *_ = simplejpeg.decode_jpeg_header(sample.images[0])
        boxes = []
        for each in self.objects[:MAX_OBJECTS]:
            corners = np.reshape(each.box, (2, 2)) / GRID
            boxes.append((prompt.clean(each.name), corners))
        return grounding.write_boxes(boxes, (width, height)), self.subtask


class Question(NamedTuple):
    """One kind of label: its system prompt, its reply's JSON schema and parser, and where replies are stored."""

    instructions: str
    schema: dict[str, Any]
    reply: type[Rationale | Grounding]
    table: str  # in which replies are stored
    fields: tuple[str, str]  # the second is blank only if the reply was unusable
    every: int = 1  # asked at every so many anchors
    cameras: int | None = None  # how many cameras' images are sent; by default, all


def _object(**properties: Any) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def _list(items: dict[str, Any], least: int, most: int) -> dict[str, Any]:
    return {"type": "array", "items": items, "minItems": least, "maxItems": most}


QUESTIONS = {
    "rationale": Question(
        """\
You explain single motions of a robot, for training another robot.
The images show the scene NOW, before the commanded motion has begun. The command is what happens in the NEXT second.
Reply with JSON that has two strings:
"seen": only what the images show now: where the gripper is relative to the objects, and any contact.
"rationale": one or two sentences on why the command suits that state: name the gripper-object relation, the contact \
or affordance, and the immediate physical effect that the motion will have.
Never describe a commanded grasp, release or contact as already done. Do not repeat the command's numbers.""",
        _object(seen=TEXT, rationale=TEXT),
        Rationale,
        "labels",
        ("seen", "rationale"),
    ),
    "grounding": Question(
        f"""\
You describe one moment of a manipulation task, for training a robot. The command is what happens in the NEXT second.
Reply with JSON that has:
"subtask": the step of the task that is under way, in a few words that begin with a verb, such as "grasp the cup".
"objects": up to {MAX_OBJECTS} objects in the image that matter to the task. Each has a short "name", and a "box" of \
[y_min, x_min, y_max, x_max], from 0 to {GRID} over the image's height and width.""",
        _object(subtask=TEXT, objects=_list(_object(name=TEXT, box=_list(COORDINATE, 4, 4)), 0, MAX_OBJECTS)),
        Grounding,
        "grounding",
        ("boxes", "subtask"),
        every=2,
        cameras=1,
    ),
}
