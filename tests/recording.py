"""A small LeRobot v2.1 recording whose right answers are plain: a lift on a turntable."""

import json

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import simplejpeg

FRAMES, FPS = 25, 10
URDF = """<robot name="lift">
  <link name="floor"/> <link name="table"/> <link name="hand"/>
  <joint name="turn" type="continuous"><parent link="floor"/><child link="table"/><axis xyz="0 0 1"/></joint>
  <joint name="lower" type="prismatic"><parent link="table"/><child link="hand"/>
    <origin xyz="0 0 1" rpy="3.141592653589793 0 0"/><axis xyz="0 0 1"/></joint>
</robot>"""
SPEC = """frame = "tool"
holdout_every = 3
cameras = { left_wrist = "wrist" }
[[arms]]
joints = { column = "joints", link = "hand" }
gripper = { column = "grip", closed = 100, open = 0 }
"""


def write_recording(root, episodes=4):
    """Each second the hand turns 20° counterclockwise and sinks 10 cm. It closes at frame 15. Frame t is grey 10 t."""
    for folder in ("meta", "data", "videos"):
        (root / folder).mkdir(parents=True)
    info = {
        "codebase_version": "v2.1",
        "fps": FPS,
        "data_path": "data/{episode_index}.parquet",
        "video_path": "videos/{video_key}{episode_index}.mp4",
        "features": {"wrist": {"dtype": "video"}},
    }
    (root / "meta/info.json").write_text(json.dumps(info))
    (root / "meta/tasks.jsonl").write_text('{"task_index": 7, "task": "放下 the cup"}\n', encoding="utf-8")
    lines = [json.dumps({"episode_index": index, "length": FRAMES}) for index in range(episodes)]
    (root / "meta/episodes.jsonl").write_text("\n".join(lines))
    t = np.arange(FRAMES)
    for index in range(episodes):
        joints = np.stack([index + np.radians(2 * t), t / 100], axis=1).tolist()
        columns = {"joints": joints, "grip": 100.0 * (t >= 15), "frame_index": t, "task_index": [7] * FRAMES}
        pq.write_table(pa.table(columns), root / f"data/{index}.parquet")
        write_video(root / f"videos/wrist{index}.mp4", FRAMES)
    (root / "lift.urdf").write_text(URDF)
    (root / "spec.toml").write_text(SPEC)
    return ["data", "prepare", root, "--spec", root / "spec.toml", "--urdf", root / "lift.urdf"]


def write_video(file, frames, fps=FPS, step=10):
    with av.open(file, "w") as video:
        stream = video.add_stream("mpeg4", fps, width=64, height=32)
        for t in range(frames):
            video.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((32, 64, 3), min(255, step * t), np.uint8))))
        video.mux(stream.encode())


def strew_litter(root):
    """What macOS, Windows and a Synology drive leave in every folder, and beside every file."""
    for path in [root, *root.rglob("*")]:
        if path.is_dir():
            names = [".DS_Store", "Thumbs.db", "desktop.ini"]
        else:
            names = [
                f"../._{path.name}",
                f"../__MACOSX/{path.name}",
                f"../@eaDir/{path.name}/x",
                f"../.Trash/{path.name}",
            ]
        for file in ((path / name).resolve() for name in names):
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(b"\0\5\26\7 Mac OS X")


def write_columns(root, episodes, fps=FPS, names=None, robot_type=None):
    """A LeRobot v2.1 recording with embedded images. An episode maps columns to rows, and cameras to a grey level."""
    for folder in ("meta", "data"):
        (root / folder).mkdir(parents=True)
    lines, features = [], {}
    for index, episode in enumerate(episodes):
        frames = max(len(values) for values in episode.values() if np.ndim(values))
        columns = {"task_index": [0] * frames}
        for name, values in episode.items():
            if np.ndim(values):
                columns[name], features[name] = np.asarray(values).tolist(), {"names": (names or {}).get(name)}
            else:
                jpeg = simplejpeg.encode_jpeg(np.full((16, 16, 3), values, np.uint8))
                columns[name], features[name] = [{"bytes": jpeg}] * frames, {"dtype": "image"}
        pq.write_table(pa.table(columns), root / f"data/{index}.parquet")
        lines.append(json.dumps({"episode_index": index, "length": frames}))
    info = {"codebase_version": "v2.1", "fps": fps, "data_path": "data/{episode_index}.parquet", "features": features}
    (root / "meta/info.json").write_text(json.dumps(info | {"robot_type": robot_type}))
    (root / "meta/tasks.jsonl").write_text('{"task_index": 0, "task": "wave"}')
    (root / "meta/episodes.jsonl").write_text("\n".join(lines))
    return root
