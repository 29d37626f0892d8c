"""Refusing a run that lacks what its parts have declared that they need."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from reinforge.config.parts import Part
from reinforge.core.cells import cell_at
from reinforge.core.errors import UserError, suggest
from reinforge.core.records import Task


def refuse_unmet_needs(
    parts: Sequence[Part],
    tasks: Sequence[Task],
    *,
    models: Collection[str] = (),
    heads: Collection[str] = (),
    objectives: Collection[str] = (),
    turns_from: str | None = None,
) -> None:
    """`tasks` are those to train on. `turns_from` is the setting that makes episodes multi-turn."""
    for part in parts:
        needs = part.info
        single = needs.single_replies
        if turns_from and (single(**part.settings) if callable(single) else single):
            raise UserError(
                f"{part} works on single replies only, and `{turns_from}` makes episodes of "
                "several turns. Remove one of the two."
            )
        for column, setting in part.needed(needs.columns).items():
            _refuse_missing_column(part, column, setting, tasks)
        for table, needed, present in (
            ("objective.models", needs.models, {"policy", "reference", *models}),
            ("objective.heads", needs.heads, heads),
            ("objectives", needs.objectives, objectives),
        ):
            for name, setting in part.needed(needed).items():
                if name not in present:
                    other = f", or name another in {setting}" if setting else ""
                    raise UserError(
                        f"{part} needs {table}.{name}, which is not set, or not in use. "
                        f"Set it{other}."
                    )


def refuse_sampler_gaps(
    parts: Sequence[Part], with_images: Iterable[Task], lacks: Mapping[str, str]
) -> None:
    """`lacks` has each feature that the sampler is without, with the reason and the cure."""
    if "images" in lacks and (task := next(iter(with_images), None)):
        raise UserError(f"{task.origin}: the prompt {lacks['images']}")
    for part in parts:
        declared = part.info.sampler
        needed = {*(declared(**part.settings) if callable(declared) else declared)}
        needed |= {"entropies"} if "sampler_entropy" in part.inputs else set()
        if missing := needed & lacks.keys():
            raise UserError(f"{part} {lacks[max(missing)]}")


def _refuse_missing_column(
    part: Part, column: str, setting: str | None, tasks: Sequence[Task]
) -> None:
    def is_empty(task: Task) -> bool:
        cell = cell_at(task.columns, column)
        return cell is None or (isinstance(cell, str | list) and not cell)

    if not (lacking := [task for task in tasks if is_empty(task)]):
        return
    if len(lacking) < len(tasks):
        raise UserError(
            f"{lacking[0].origin}: {part} needs the column {column!r}, which is empty in "
            f"{len(lacking)} of {len(tasks)} rows. Fill it in, or remove those rows."
        )
    other = f", or name another with --set {setting}=NAME" if setting else ""
    raise UserError(
        f"{part} needs the column {column!r}, and no row of the data has it. Add it{other}. "
        f"{suggest(column, tasks[0].columns.keys() - {column})}"
    )


def at_their_longest(parts: Sequence[Part], tasks: Sequence[Task], max_tokens: int) -> list[Task]:
    """The tasks with all that the parts may add to their prompts; none if they add nothing."""
    longest = list[Task]()
    for part in parts:
        if lengthen := part.info.longest_prompt:
            settings = part.greatest_settings()
            longest = [lengthen(task, max_tokens, **settings) for task in longest or tasks]
    return longest
