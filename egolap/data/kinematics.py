"""Forward kinematics from a URDF. Meshes are not needed."""

from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
from jaxtyping import Float
from scipy.spatial.transform import Rotation

from egolap.errors import UserError

KINDS = ("fixed", "revolute", "continuous", "prismatic")


@dataclass(frozen=True, kw_only=True)
class Joint:
    kind: str
    offset: Float[np.ndarray, " 3"]
    rotation: Float[np.ndarray, "3 3"]
    axis: Float[np.ndarray, " 3"]


class Chain:
    """The joints from a URDF's root to one link."""

    def __init__(self, urdf: Path, link: str) -> None:
        try:
            self._joints = _path_to(ElementTree.parse(urdf).getroot(), link)
        except (OSError, ElementTree.ParseError, ValueError) as error:
            raise UserError(f"{urdf}: not a usable URDF: {error}") from None
        self.size = sum(joint.kind != "fixed" for joint in self._joints)

    def pose(
        self, values: Float[np.ndarray, "T joints"], radians_per_unit: float = 1.0
    ) -> tuple[Float[np.ndarray, "T 3"], Float[np.ndarray, "T 3 3"]]:
        position, rotation = np.zeros((len(values), 3)), np.tile(np.eye(3), (len(values), 1, 1))
        columns = iter(values.T)
        for joint in self._joints:
            position, rotation = position + rotation @ joint.offset, rotation @ joint.rotation
            if joint.kind == "prismatic":
                position += rotation @ joint.axis * next(columns)[:, None]
            elif joint.kind != "fixed":
                turn = Rotation.from_rotvec(np.outer(next(columns) * radians_per_unit, joint.axis))
                rotation = rotation @ turn.as_matrix()
        return position, rotation


def _path_to(robot: ElementTree.Element, link: str) -> list[Joint]:
    above = {_attribute(joint, "child", "link"): joint for joint in robot.findall("joint")}
    if link not in above:
        raise ValueError(f"no joint leads to the spec's link '{link}'; its links are {', '.join(above) or 'none'}")
    joints = []
    while (joint := above.pop(link, None)) is not None:
        if joint.get("type") not in KINDS or joint.find("mimic") is not None:
            raise ValueError(f"joint '{joint.get('name')}' must be independent, and one of {', '.join(KINDS)}")
        axis = _vector(joint, "axis", "xyz", "1 0 0")
        joints.append(
            Joint(
                kind=joint.attrib["type"],
                offset=_vector(joint, "origin", "xyz", "0 0 0"),
                rotation=Rotation.from_euler("xyz", _vector(joint, "origin", "rpy", "0 0 0")).as_matrix(),
                axis=axis / (np.linalg.norm(axis) or 1),  # exporters give fixed joints a zero axis
            )
        )
        link = _attribute(joint, "parent", "link")
    return joints[::-1]


def _attribute(joint: ElementTree.Element, tag: str, name: str, default: str = "") -> str:
    element = joint.find(tag)
    return default if element is None else element.get(name, default)


def _vector(joint: ElementTree.Element, tag: str, name: str, default: str) -> Float[np.ndarray, " 3"]:
    return np.array(_attribute(joint, tag, name, default).split(), float).reshape(3)
