"""The prompts that a decoder generates from: rows of the user's data, or a generated prompt."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from onnxprof.errors import InputError
from onnxprof.graph.model import Model
from onnxprof.inputs.declared import Declared, declared_inputs, table_rows
from onnxprof.inputs.input_planner import InputPlanner
from onnxprof.inputs.user_data import Reader
from onnxprof.inputs.workload import Guess, Point, Workload
from onnxprof.runtime.host import Host
from onnxprof.runtime.session_config import GenerationSpec
from onnxprof.text import named


class Prompts:
    def __init__(self, decoder: Model, generation: GenerationSpec, host: Host) -> None:
        companions, ids, settings = generation.companions, generation.wiring["ids"], host.settings
        # The model that reads the prompt.
        self.first_model = companions.get("encoder") or companions.get("first") or decoder
        inputs = declared_inputs(self.first_model)
        self._names = [declared.name for declared in inputs] if "encoder" in companions else [ids]
        reader = Reader(inputs, notice=host.context.notice)
        data = reader.read(Path(settings.inputs)) if settings.inputs else []
        self.notes = reader.notes
        self.rows, words = [], table_rows(self.first_model.graph, ids)
        for sample in data:
            for number, row in enumerate(_rows(sample.arrays, inputs)):
                if words and ids in row and ((row[ids] < 0) | (row[ids] >= words)).any():
                    raise InputError(
                        f"Row {number} of {sample.name} has a token id outside the model's "
                        f"vocabulary of {words:,}. Make the prompts with the model's own tokenizer."
                    )
                self.rows.append({key: row[key] for key in self._names if key in row})
        if any(not row or not all(array.size for array in row.values()) for row in self.rows):
            raise InputError(f"A sample of --inputs has no prompt. Give each its {self._names[0]}.")
        by_length = sorted(self.rows, key=lambda row: next(iter(row.values())).size) or [{}]
        self.inputs = InputPlanner(self.first_model, settings, by_length[len(by_length) // 2])
        for name in settings.dim:
            if self.inputs.roles[name] == "past":
                raise InputError(f"--generate starts with an empty cache. Remove --dim {name}.")

    def prompt_of(self, workload: Workload) -> Workload:
        """Return `workload` with only the prompt's inputs. Generation supplies the others."""
        feeds = [feed for feed in workload.feeds if feed.declared.name in self._names]
        return replace(workload, feeds=feeds)

    def arrays(self, row: dict[str, Any], point: Point, guess: Guess) -> dict[str, Any]:
        return self.prompt_of(self.inputs.with_data(row).workload(point, guess)).arrays(1)


def _rows(arrays: dict[str, Any], inputs: list[Declared]) -> list[dict[str, Any]]:
    """Split a file's batch of prompts into single prompts, each without its padding."""
    ranks = {declared.name: len(declared.dims or ()) for declared in inputs}
    arrays = {name: a[None] if np.ndim(a) == ranks[name] - 1 else a for name, a in arrays.items()}
    arrays = {name: array for name, array in arrays.items() if np.ndim(array) > 1}
    mask = next((a for name, a in arrays.items() if named(name, "masks?")), np.zeros(0))
    return [
        {
            name: array[[row]][:, mask[row] != 0] if mask.shape == array.shape else array[[row]]
            for name, array in arrays.items()
        }
        for row in range(min(map(len, arrays.values()), default=1))
    ]
