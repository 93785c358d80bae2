"""Meta-World MT50 (Yu et al., 2019), in the difficulty groups of Seo et al. (2022)."""

from egolap.benchmarks.benchmark import Benchmark

INSTRUCTIONS = {
    "easy": {
        "button-press": "push the button in",
        "button-press-topdown": "push the button down",
        "button-press-topdown-wall": "avoid the wall and push the button down",
        "button-press-wall": "avoid the wall and push the button in",
        "coffee-button": "start the coffee machine",
        "dial-turn": "turn the dial",
        "door-close": "shut the door",
        "door-lock": "lock the door",
        "door-open": "open the door",
        "door-unlock": "unlock the door",
        "drawer-close": "shut the drawer",
        "drawer-open": "open the drawer",
        "faucet-close": "shut the tap",
        "faucet-open": "open the tap",
        "handle-press": "lower the handle",
        "handle-press-side": "lower the handle from the side",
        "handle-pull": "raise the handle",
        "handle-pull-side": "raise the handle from the side",
        "lever-pull": "raise the lever",
        "peg-unplug-side": "unplug the peg",
        "plate-slide": "slide the disc into the net",
        "plate-slide-back": "drag the disc from the net",
        "plate-slide-back-side": "drag the disc from the net on the side",
        "plate-slide-side": "slide the disc into the net on the side",
        "reach": "go to the marker",
        "reach-wall": "avoid the wall and go to the marker",
        "window-close": "shut the window",
        "window-open": "open the window",
    },
    "medium": {
        "basketball": "put the ball in the hoop",
        "bin-picking": "move the block to the other bin",
        "box-close": "put the lid on the box",
        "coffee-pull": "take the mug from the coffee machine",
        "coffee-push": "slide the mug to the coffee machine",
        "hammer": "drive the nail in",
        "peg-insert-side": "put the peg in the hole",
        "push-wall": "avoid the wall and slide the puck to the marker",
        "soccer": "roll the ball into the net",
        "sweep": "sweep the block over the edge",
        "sweep-into": "sweep the block into the hole",
    },
    "hard": {
        "assembly": "put the ring on the peg",
        "hand-insert": "lower the block into the hole",
        "pick-out-of-hole": "lift the puck from the hole",
        "pick-place": "carry the puck to the marker",
        # The published prompts do not tell these two apart either.
        "push": "slide the puck to the marker",
        "push-back": "slide the puck to the marker",
    },
    "very-hard": {
        "disassemble": "take the ring from the peg",
        "pick-place-wall": "avoid the wall and carry the puck to the marker",
        "shelf-place": "put the block on the shelf",
        "stick-pull": "drag the flask with the stick",
        "stick-push": "push the flask with the stick",
    },
}

METAWORLD = Benchmark(
    name="metaworld",
    everything="mt50",
    groups={group: list(tasks) for group, tasks in INSTRUCTIONS.items()},
    options={
        task: {"task": task, "instruction": instruction}
        for tasks in INSTRUCTIONS.values()
        for task, instruction in tasks.items()
    },
    # Published figures have this MuJoCo. Later ones collide differently, and the experts fail more often.
    requirements=["metaworld==3.1.2", "mujoco==3.3.0", "gymnasium~=1.4.0"],
    pythons=">=3.11,<3.14",
    protocol={"replan_seconds": 0.2, "episodes": 20},
    has_experts=True,
    is_light=True,
    shorter_horizon=160,
)
