"""Reads kinematic chains from a robot's description: a URDF or an MJCF file. Meshes are not needed."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal
from xml.etree import ElementTree

import numpy as np
from jaxtyping import Float
from scipy.spatial.transform import Rotation

from egolap.data.kinematics import Chain, Joint
from egolap.data.spec import Mount, Spec
from egolap.errors import UserError

Kind = Literal["fixed", "revolute", "prismatic"]
URDF_KINDS: dict[str, Kind] = {
    "fixed": "fixed",
    "revolute": "revolute",
    "continuous": "revolute",
    "prismatic": "prismatic",
}


class NoSuchLinkError(ValueError):
    """The description has no link, body or site of the given name."""


def read_chains(spec: Spec, description: Path | None) -> list[Chain | None]:
    """Reads each arm's chain. An arm has none if its pose is recorded, or if it is trained in joint space."""
    chains: list[Chain | None] = []
    for arm in spec.arms:
        joints = arm.joints
        if joints and description:
            chains.append(read_chain(description, joints.link, joints.mount))
        elif joints and not spec.in_joint_space:
            raise UserError(
                "this spec gives joint angles, so it needs the robot's URDF or MJCF; pass --urdf FILE, "
                "or add frame=joint to train in joint space, which has no language actions"
            )
        elif joints and not joints.count:
            raise UserError("without --urdf, the spec must count each arm's joints; add arms.0.joints.count=N")
        else:
            chains.append(None)
    return chains


def read_chain(description: Path, link: str, mount: Mount | None = None) -> Chain:
    """Reads the joints from a description's root to `link`. If it lacks that link, `mount` may say where it is."""
    try:
        root = ElementTree.parse(description).getroot()
        try:
            return Chain(_joints(description, root, link))
        except NoSuchLinkError:
            if not mount or mount.robot not in root.get("name", root.get("model", "")):
                raise
            return Chain([*_joints(description, root, mount.parent), _fixed(mount.xyz, _from_rpy(mount.rpy))])
    except (OSError, ElementTree.ParseError, ValueError) as error:
        raise UserError(f"{description}: not a usable URDF or MJCF: {error}") from None


def _joints(file: Path, root: ElementTree.Element, link: str) -> list[Joint]:
    return list(_from_mjcf(file, link) if root.tag == "mujoco" else _from_urdf(root, link))[::-1]


def _fixed(offset: Any, rotation: Rotation) -> Joint:
    return Joint(offset=tuple(offset), rotation=rotation.as_matrix().tolist())


def _from_rpy(angles: Any) -> Rotation:
    return Rotation.from_euler("xyz", angles)


def _from_urdf(robot: ElementTree.Element, link: str) -> Iterator[Joint]:
    """Yields a URDF's joints, from `link` back to the root."""
    above = {_attribute(joint, "child", "link"): joint for joint in robot.findall("joint")}
    if link not in above:
        raise NoSuchLinkError(
            f"no joint leads to the spec's joints.link '{link}'; its links are {', '.join(above) or 'none'}"
        )
    while link in above:
        joint = above.pop(link)  # removed, so that a cycle ends
        kind = joint.get("type", "")
        if kind not in URDF_KINDS or joint.find("mimic") is not None:
            raise ValueError(f"joint '{joint.get('name')}' must be independent, and one of {', '.join(URDF_KINDS)}")
        axis = _vector(joint, "axis", "xyz", "1 0 0")
        low, high, speed = (float(_attribute(joint, "limit", name, "0")) for name in ("lower", "upper", "velocity"))
        yield Joint(
            kind=URDF_KINDS[kind],
            offset=tuple(_vector(joint, "origin", "xyz", "0 0 0")),
            rotation=_from_rpy(_vector(joint, "origin", "rpy", "0 0 0")).as_matrix().tolist(),
            axis=tuple(axis / (np.linalg.norm(axis) or 1)),  # exporters give fixed joints a zero axis
            limits=(low, high) if -np.inf < low < high < np.inf and kind != "continuous" else None,
            top_speed=speed if 0 < speed < np.inf else None,  # exporters write 0 where they know none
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
        return _fixed(part.pos, Rotation.from_quat(part.quat, scalar_first=True))

    sites = [site.name for site in spec.sites if site.name]
    bodies = [body.name for body in spec.bodies if body.name]
    if link not in sites + bodies:
        raise NoSuchLinkError(
            f"it has no site or body '{link}' for the spec's joints.link, only {', '.join(sites + bodies)}"
        )
    if link in sites:
        site = model.site(link)
        yield fixed(site)
        body = model.body(site.bodyid[0])
    else:
        body = model.body(link)
    types = mujoco.mjtJoint
    kinds: dict[int, Kind] = {int(types.mjJNT_HINGE): "revolute", int(types.mjJNT_SLIDE): "prismatic"}
    while body.id:
        for number in reversed(range(body.jntadr[0], body.jntadr[0] + body.jntnum[0])):
            joint = model.joint(number)
            if joint.type[0] not in kinds:
                raise ValueError(f"joint '{joint.name}' must be a hinge or a slide")
            yield Joint(offset=tuple(-joint.pos))
            yield Joint(
                kind=kinds[joint.type[0]],
                offset=tuple(joint.pos),
                axis=tuple(joint.axis),
                limits=tuple(joint.range) if joint.limited[0] else None,
                zero=joint.qpos0[0],
            )
        yield fixed(body)
        body = model.body(body.parentid[0])
