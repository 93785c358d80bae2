"""Recordings that state one fact twice, and recordings as recorders really leave them."""

import io
import json

import av
import numpy as np
import pandas as pd
import pytest
import simplejpeg
from commands import here
from PIL import Image
from recording import FPS, FRAMES, strew_litter, write_recording, write_video
from scipy.spatial.transform import Rotation

from egolap.data import draft, forms, images
from egolap.data.dataset import Dataset
from egolap.data.sources import lerobot_videos, video
from egolap.data.sources.source import Recording
from egolap.errors import UserError

T = np.arange(FRAMES)


@pytest.fixture
def root(tmp_path):
    return tmp_path / "recording"


@pytest.fixture
def prepare(root, tmp_path):
    command = write_recording(root, episodes=2)

    def run(*more):
        here(*command, "--out", tmp_path / "set", *more)
        return Dataset(tmp_path / "set")

    return run


def change_rows(root, **columns):
    for file in root.glob("data/*.parquet"):
        pd.read_parquet(file).assign(**columns).to_parquet(file)


def sunk_cm(window):
    return -100 * window.actions[-1, 2]


def grey(jpeg):
    return simplejpeg.decode_jpeg(jpeg).mean()


@pytest.mark.parametrize("spec_fps", [5, 30])
def test_the_recordings_rate_is_believed_before_the_specs(prepare, spec_fps):
    found = prepare(f"fps={spec_fps}")
    assert found.info.fps == FPS and sunk_cm(found.train[0]) == pytest.approx(10)
    assert found.info.notes == [f"the recording's own 10 fps is used, not the spec's {spec_fps}"]


@pytest.mark.parametrize(("right", "cm"), [(5, 5), (10, 10)])
def test_timestamps_at_another_rate_are_refused_until_the_spec_chooses(prepare, root, right, cm):
    change_rows(root, timestamp=T / 5)
    with pytest.raises(UserError, match="states 10 fps, but its timestamps run at 5 fps"):
        prepare()
    assert sunk_cm(prepare(f"fps={right}").train[0]) == pytest.approx(cm)


@pytest.mark.parametrize("steps", [T + 2 * (T > 3) + (T > 9), T * 1.06, T + 0.4 * (T % 2) + (T > 12)])
def test_dropped_and_late_frames_give_the_true_speed(prepare, root, steps):
    change_rows(root, timestamp=np.float32(100 + steps / FPS), joints=np.outer(steps, [0, 0.01]).tolist())
    found = prepare()
    for frame in range(10):
        np.testing.assert_allclose(found.train[frame].actions[:, 2], np.arange(1, 31) / -300, atol=1e-4)
        assert abs(grey(found.train[frame].images[0]) - 10 * frame) < 3
    dropped = round(np.diff(steps)[np.diff(steps) > 1.5].sum() - (np.diff(steps) > 1.5).sum())
    assert found.info.counts.get("frames_dropped_by_the_recorder", 0) == 2 * dropped


def test_no_window_spans_a_pause(prepare, root):
    change_rows(root, timestamp=T / FPS + 3 * (T > 12))
    found = prepare()
    assert [window.frame for window in found.train] == [0, 1, 2, *range(13, FRAMES)]
    assert found.info.counts["frames_before_a_pause"] == 2 * 10


@pytest.mark.parametrize(
    ("cut", "message"),
    [
        (lambda text: text.splitlines()[1], "lists 1 episodes, but data/ has rows for 1 more"),
        (lambda text: "\n".join(text.splitlines()[::-1])[:-5], "episodes.jsonl ends in an unfinished line"),
    ],
)
def test_a_listing_that_is_cut_short_stops_it(prepare, root, cut, message):
    listing = root / "meta/episodes.jsonl"
    listing.write_text(cut(listing.read_text()))
    with pytest.raises(UserError, match=f"{message}.*--partial"):
        prepare()
    assert prepare("--partial").index["episode"].to_pylist() == [1]


def test_fewer_episodes_than_the_stated_total_stop_it(prepare, root):
    info = json.loads((root / "meta/info.json").read_text())
    (root / "meta/info.json").write_text(json.dumps(info | {"total_episodes": 81}))
    with pytest.raises(UserError, match=r"lists 2 episodes, but meta/info\.json says 81"):
        prepare()


@pytest.mark.parametrize(("frames", "fps", "step"), [(FRAMES + 9, FPS, 10), (2 * FRAMES, 2 * FPS, 5)])
def test_a_video_with_more_frames_than_rows_is_read_by_time(prepare, root, frames, fps, step):
    write_video(root / "videos/wrist1.mp4", frames, fps, step)
    strew_litter(root)
    np.testing.assert_allclose([grey(window.images[0]) for window in prepare().train], 10 * T, atol=3)


def test_leftover_frames_in_a_shared_video_are_told_from_drifted_times(tmp_path):
    write_video(file := tmp_path / "shared.mp4", 24)

    def shown(*spans):
        places = lerobot_videos.places(dict(enumerate(lerobot_videos.Span(*span) for span in spans)), FPS)
        reels = [lerobot_videos.pictures(file, each, FPS, T[: each.span.rows] / FPS, 64) for each in places.values()]
        return [[round(grey(jpeg) / 10) for jpeg in reel] for reel in reels]

    assert shown((3, 0, 1), (4, 1, 1.4), (2, 1.4, 2.4)) == [[0, 1, 2], [10, 11, 12, 13], [14, 15]]
    with pytest.raises(UserError, match="24 frames for 20 rows, and its timestamps do not fit"):
        shown((10, 0, 1.4), (10, 1.4, 2.8))


QUADRANTS = np.kron([[30, 90], [160, 230]], np.ones((16, 32)))[..., None].repeat(3, 2).astype(np.uint8)


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, -90, 30])
def test_a_video_is_read_as_a_player_shows_it(tmp_path, degrees, mirrored):
    with av.open(file := tmp_path / "turned.mp4", "w") as film:
        stream = film.add_stream("libx264", FPS, width=64, height=32)
        stream.set_display_rotation(degrees, hflip=mirrored)
        film.mux([*stream.encode(av.VideoFrame.from_ndarray(QUADRANTS)), *stream.encode()])
    if degrees % 90:
        with pytest.raises(UserError, match="rotation"):
            list(video.pictures(file, 64))
        return
    (jpeg,) = video.pictures(file, 64)
    expected = np.rot90(QUADRANTS, degrees // 90)[:, :: -1 if mirrored else 1]
    assert np.abs(simplejpeg.decode_jpeg(jpeg).astype(int) - expected).mean() < 4


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_a_picture_is_read_as_a_viewer_shows_it(kind):
    tags, file = Image.Exif(), io.BytesIO()
    tags[274] = 6  # to be turned clockwise
    Image.fromarray(QUADRANTS).save(file, kind, exif=tags)
    shown = simplejpeg.decode_jpeg(images.compress(file.getvalue(), 64))
    assert np.abs(shown.astype(int) - np.rot90(QUADRANTS, -1)).mean() < 4


def pointing_down(tilt_deg, yaw_deg):
    steps = np.linspace(0, 1, 60)
    angles = np.column_stack([180 + tilt_deg * (2 * steps - 1), 0 * steps, yaw_deg * steps])
    return Rotation.from_euler("xyz", angles, degrees=True)


def unwrapped_vectors(turns):
    """As a simulator gives them: on one side, with angles past a half turn."""
    vectors = turns.as_rotvec()
    return np.where(vectors[:, :1] < 0, vectors * (1 - 2 * np.pi / turns.magnitude()[:, None]), vectors)


@pytest.mark.parametrize("yaw_deg", [20, -70, 150])
@pytest.mark.parametrize(
    ("form", "write"),
    [("euler", lambda turns: turns.as_euler("xyz")), ("rotvec", Rotation.as_rotvec), ("rotvec", unwrapped_vectors)],
)
def test_a_draft_tells_the_form_by_values_and_not_by_labels(form, write, yaw_deg):
    state = np.hstack([np.full((60, 3), 0.3), write(pointing_down(8, yaw_deg))])
    labels = {"state": ["x", "y", "z", "roll", "pitch", "yaw"]}
    recording = Recording(
        frames=60, fps=20, columns={"state": lambda: state}, cameras={}, instructions=[], names=labels
    )
    guess = draft.draft(recording, draft.read_columns([recording] * 2), [])
    assert guess.table["arms"][0]["rotation"]["form"] == form


def test_a_position_with_one_angle_is_not_drafted_as_a_pose():
    state = np.linspace(0, 1, 240).reshape(60, 4)
    labels = {"state": ["end/position"] * 3 + ["end/orientation"]}
    recording = Recording(
        frames=60, fps=20, columns={"state": lambda: state}, cameras={}, instructions=[], names=labels
    )
    guess = draft.draft(recording, draft.read_columns([recording] * 2), [])
    assert "rotation" not in str(guess.table)


@pytest.mark.parametrize(
    ("form", "evidence"), [("euler", "its values are those of rotvec"), ("xyzw", "it is labelled wxyz")]
)
def test_a_spec_whose_form_the_recording_contradicts_is_doubted(prepare, root, tmp_path, form, evidence):
    turns = pointing_down(8, 150)[:: 60 // FRAMES][:FRAMES]
    values = unwrapped_vectors(turns) if form == "euler" else turns.as_quat(scalar_first=True)
    change_rows(root, place=np.outer(T, [0.01, 0, 0]).tolist(), turn=values.tolist())
    info = json.loads((root / "meta/info.json").read_text())
    info["features"]["turn"] = {"names": ["q_w", "q_x", "q_y", "q_z"][: values.shape[1]]}
    (root / "meta/info.json").write_text(json.dumps(info))
    pose = f'position.column = "place"\nrotation = {{ column = "turn", form = "{form}" }}'
    spec = (root / "spec.toml").read_text().replace('joints = { column = "joints", link = "hand" }', pose)
    (root / "spec.toml").write_text(spec)
    with pytest.raises(UserError, match=f"as {form}, but {evidence}.*rotation-form"):
        prepare()
    assert len(prepare(f"arms.0.rotation.form={evidence.split()[-1]}").train) == FRAMES


def test_any_smooth_turn_is_never_taken_for_the_other_form():
    rng = np.random.default_rng(0)
    for _ in range(100):
        turns = Rotation.random(rng=rng) * Rotation.from_rotvec(rng.normal(0, 0.04, (100, 3)).cumsum(0))
        assert forms.evident_form([turns.as_euler("xyz")]) != "rotvec"
        assert forms.evident_form([turns.as_rotvec()]) != "euler"
