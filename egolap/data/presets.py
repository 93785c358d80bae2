"""`egolap presets`: the configs, specs and mixtures that come with egolap."""

from pathlib import Path

from egolap.config import loading
from egolap.data import mixture, spec
from egolap.errors import UserError

FOLDERS = {"config": loading.PRESETS, "spec": spec.PRESETS, "mixture": mixture.PRESETS}


def list_presets() -> dict[str, dict[str, str]]:
    """Returns the first sentence of each preset's opening comment, by its kind and name."""
    return {
        kind: {file.stem: _summary(file) for file in sorted(folder.glob("*.toml"), key=lambda file: file.stem)}
        for kind, folder in FOLDERS.items()
    }


def read_preset(name: str, kind: str | None = None) -> str:
    """Returns a preset's TOML file. Without `kind`, a config comes before a spec or a mixture of the same name."""
    known = {each: names for each, names in list_presets().items() if kind in (None, each)}
    for each, names in known.items():
        if name in names:
            return (FOLDERS[each] / f"{name}.toml").read_text(encoding="utf-8")
    choices = sorted({each for names in known.values() for each in names})
    raise UserError(f"no {kind or 'preset'} is called '{name}'; choose from {', '.join(choices)}")


def _summary(file: Path) -> str:
    first_line = file.read_text(encoding="utf-8").partition("\n")[0]
    return first_line.removeprefix("# ").partition(". ")[0].removesuffix(".")
