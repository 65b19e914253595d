"""WebDataset: tars in which KEY.jpg, KEY.json and the like make up one step."""

from dataclasses import replace

from rl_prep.core import names
from rl_prep.core.errors import DataError
from rl_prep.core.progress import note
from rl_prep.sources.files.errors import reading
from rl_prep.sources.files.frames import first_value, is_camera
from rl_prep.sources.files.kinds import KEY_NUMBER, KEY_PREFIX
from rl_prep.sources.files.tables import as_arrays
from rl_prep.sources.readers.choose_layout import choose_layout
from rl_prep.sources.readers.source import Source, Unit
from rl_prep.sources.readers.survey import Survey
from rl_prep.sources.readers.tables import StepTable
from rl_prep.sources.roles import FLAGS, usual_roles


def recognises(survey: Survey) -> bool:
    return survey.kind == "tar"


def open_source(survey: Survey) -> Source:
    options, tars = survey.options, survey.tables
    with reading(tars.file):
        sample = as_arrays(tars.all_columns)
    roles = usual_roles(sample).keys() | options.roles.keys()
    has_bounds = bool(roles & {"episode", "step", "first", "episode_starts", *FLAGS})
    has_cameras = any(is_camera(name, rows) for name, rows in sample.items())
    if not (has_bounds or has_cameras or "action" in roles or names.main_state(sample)):
        raise DataError(f"{tars.file} is an archive, but holds no WebDataset steps. Unpack it, and fetch the folder.")
    if not has_bounds and first_value(sample[KEY_PREFIX]) is not None and sample[KEY_PREFIX].dtype == object:
        note("No field tells the episodes apart, so a sample's key is read as its episode and then its step.")
        options = replace(options, column=options.roles | {"episode": [KEY_PREFIX], "step": [KEY_NUMBER]})
    named = {name for chosen in options.roles.values() for name in chosen}
    sample = {name: rows for name, rows in sample.items() if name in named or name not in (KEY_PREFIX, KEY_NUMBER)}
    layout = choose_layout("WebDataset", sample, options)
    units = [Unit(name, continues=number > 0) for number, name in enumerate(tars.tables)]
    return Source(survey.files, StepTable(survey.files.root, layout), units)
