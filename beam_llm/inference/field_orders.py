"""The order of `field_columns`, kept in the checkpoint: with another order, no stored answer would match."""

import copy
import dataclasses
import json
from collections.abc import Callable

from beam_llm.core import storage
from beam_llm.core.errors import ConfigurationError
from beam_llm.core.hashing import digest
from beam_llm.inference.workload import Workload
from beam_llm.tasks.generate import GenerateTask
from beam_llm.tasks.prompts import Prompter

Order = tuple[str, ...]


def field_orders(workload: Workload) -> dict[str, Order]:
    """By output column, for the prompts that show fields."""
    tasks = [task for task in workload.tasks if isinstance(task, GenerateTask)]
    return {task.output.name: order for task in tasks if (order := task.prompter.field_columns)}


def order_fields(
    workload: Workload, root: str | None, choose: Callable[[Prompter], Order] | None = None
) -> Workload:
    """Takes the order that the checkpoint `root` keeps, or else that of `choose`, or else the one given.

    Prompts with the same columns get the same order, and so share their fields.
    """
    tasks, orders = list(workload.tasks), dict[frozenset[str], Order]()
    for index, task in enumerate(tasks):
        if isinstance(task, GenerateTask) and (given := task.prompter.field_columns):
            if (key := frozenset(given)) not in orders:
                kept = _read(order_file(root, given), given) if root else None
                orders[key] = kept or (choose(task.prompter) if choose else given)
            tasks[index] = ordered = copy.copy(task)
            ordered.prompter = task.prompter.with_field_order(orders[key])
    return dataclasses.replace(workload, tasks=tasks)


def keep_orders(workload: Workload, root: str) -> tuple[str, ...]:
    """Writes each order that the checkpoint lacks. Gives the files of all."""
    files = {order_file(root, order): order for order in field_orders(workload).values()}
    for path, order in files.items():
        with storage.explained(f"write {path}"):
            if not storage.exists(path):
                storage.write(path, json.dumps({"version": 1, "order": order}).encode())
    return tuple(files)


def order_file(root: str, columns: Order) -> str:
    return f"{root}/v1/fields/{digest(json.dumps(sorted(columns)).encode()).hex()}.json"


def _read(path: str, columns: Order) -> Order | None:
    with storage.explained(f"read {path}"):
        if not storage.exists(path):
            return None
        text = storage.read(path)
    try:
        if sorted(order := json.loads(text)["order"]) == sorted(columns):
            return tuple(order)
    except (ValueError, KeyError, TypeError):
        pass
    raise ConfigurationError(
        f'{path} is damaged. Write {{"order": [...]}} there, with the field_order of an earlier report. '
        "Or remove it: a new order is then chosen, and the stored answers may not match."
    )
