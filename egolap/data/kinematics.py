"""Forward kinematics from a URDF or an MJCF file. Meshes are not needed."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
from jaxtyping import Float
from scipy.spatial.transform import Rotation

from egolap.errors import UserError

KINDS = ("fixed", "revolute", "continuous", "prismatic")
UNLIMITED = (-np.inf, np.inf)


@dataclass(frozen=True, kw_only=True)
class Joint:
    """A fixed transform from the parent's frame, followed by a motion about or along `axis`."""

    kind: str = "fixed"
    offset: Float[np.ndarray, " 3"]
    rotation: Float[np.ndarray, "3 3"] = field(default_factory=lambda: np.eye(3))
    axis: Float[np.ndarray, " 3"] = field(default_factory=lambda: np.zeros(3))
    limits: tuple[float, float] = UNLIMITED
    zero: float = 0.0  # the value at which the joint is as drawn


class Chain:
    """The joints from a description's root to one link, body or site."""

    def __init__(self, description: Path, link: str) -> None:
        try:
            root = ElementTree.parse(description).getroot()
            joints = _from_mjcf(description, link) if root.tag == "mujoco" else _from_urdf(root, link)
            self._joints = list(joints)[::-1]
        except (OSError, ElementTree.ParseError, ValueError) as error:
            raise UserError(f"{description}: not a usable URDF or MJCF: {error}") from None
        moving = [joint for joint in self._joints if joint.kind != "fixed"]
        self.size = len(moving)
        self.limits = np.array([joint.limits for joint in moving]).reshape(-1, 2)
        self.turning = np.array([joint.kind != "prismatic" for joint in moving], bool)

    def pose(
        self, values: Float[np.ndarray, "T joints"]
    ) -> tuple[Float[np.ndarray, "T 3"], Float[np.ndarray, "T 3 3"]]:
        """Computes the link's positions and rotations from joint values in radians and metres."""
        position = np.zeros((len(values), 3))
        rotation = np.tile(np.eye(3), (len(values), 1, 1))
        columns = iter(values.T)
        for joint in self._joints:
            position = position + rotation @ joint.offset
            rotation = rotation @ joint.rotation
            if joint.kind == "fixed":
                continue
            amount = next(columns) - joint.zero
            if joint.kind == "prismatic":
                position += (rotation @ joint.axis) * amount[:, None]
            else:
                rotation = rotation @ Rotation.from_rotvec(np.outer(amount, joint.axis)).as_matrix()
        return position, rotation


def _from_urdf(robot: ElementTree.Element, link: str) -> Iterator[Joint]:
    """Yields a URDF's joints, from `link` back to the root."""
    above = {_attribute(joint, "child", "link"): joint for joint in robot.findall("joint")}
    if link not in above:
        raise ValueError(f"no joint leads to the spec's link '{link}'; its links are {', '.join(above) or 'none'}")
    while link in above:
        joint = above.pop(link)  # removed, so that a cycle ends
        if joint.get("type") not in KINDS or joint.find("mimic") is not None:
            raise ValueError(f"joint '{joint.get('name')}' must be independent, and one of {', '.join(KINDS)}")
        axis = _vector(joint, "axis", "xyz", "1 0 0")
        low = float(_attribute(joint, "limit", "lower", "0"))
        high = float(_attribute(joint, "limit", "upper", "0"))
        yield Joint(
            kind=joint.attrib["type"],
            offset=_vector(joint, "origin", "xyz", "0 0 0"),
            rotation=Rotation.from_euler("xyz", _vector(joint, "origin", "rpy", "0 0 0")).as_matrix(),
            axis=axis / (np.linalg.norm(axis) or 1),  # exporters give fixed joints a zero axis
            limits=(low, high) if low < high and joint.get("type") != "continuous" else UNLIMITED,
        )
        link = _attribute(joint, "parent", "link")


def _attribute(joint: ElementTree.Element, tag: str, name: str, default: str = "") -> str:
    element = joint.find(tag)
    return default if element is None else element.get(name, default)


def _vector(joint: ElementTree.Element, tag: str, name: str, default: str) -> Float[np.ndarray, " 3"]:
    return np.array(_attribute(joint, tag, name, default).split(), float).reshape(3)


def _from_mjcf(file: Path, link: str) -> Iterator[Joint]:
    """Yields an MJCF's joints, from the site or body `link` back to the root.

    MuJoCo resolves defaults, includes and angle units, once all that needs other files is deleted.
    """
    import mujoco

    spec = mujoco.MjSpec.from_file(str(file))
    for part in [*spec.pairs, *spec.sensors, *spec.geoms, *spec.meshes, *spec.hfields, *spec.textures, *spec.materials]:
        spec.delete(part)
    spec.compiler.boundmass = spec.compiler.boundinertia = 1e-3
    model = spec.compile()

    def fixed(part: Any) -> Joint:
        return Joint(offset=part.pos, rotation=Rotation.from_quat(part.quat, scalar_first=True).as_matrix())

    sites = [site.name for site in spec.sites if site.name]
    bodies = [body.name for body in spec.bodies if body.name]
    if link not in sites + bodies:
        raise ValueError(f"it has no site or body '{link}', only {', '.join(sites + bodies)}")
    if link in sites:
        site = model.site(link)
        yield fixed(site)
        body = model.body(site.bodyid[0])
    else:
        body = model.body(link)
    kinds = {int(mujoco.mjtJoint.mjJNT_HINGE): "revolute", int(mujoco.mjtJoint.mjJNT_SLIDE): "prismatic"}
    while body.id:
        for number in reversed(range(body.jntadr[0], body.jntadr[0] + body.jntnum[0])):
            joint = model.joint(number)
            if joint.type[0] not in kinds:
                raise ValueError(f"joint '{joint.name}' must be a hinge or a slide")
            limits = tuple(joint.range) if joint.limited[0] else UNLIMITED
            yield Joint(offset=-joint.pos)
            yield Joint(
                kind=kinds[joint.type[0]], offset=joint.pos, axis=joint.axis, limits=limits, zero=joint.qpos0[0]
            )
        yield fixed(body)
        body = model.body(body.parentid[0])
