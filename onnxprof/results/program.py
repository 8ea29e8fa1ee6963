"""What `onnxprof run` recorded of a program. The values of its inputs are never in here."""

from msgspec import Struct

KEPT_FOLDER, KEPT_MODEL = "kept-inputs", "model.onnx"


class Use(Struct, frozen=True, omit_defaults=True):
    """All the sessions that a program opened for one model with one set of options."""

    model: str
    provider: str
    # The provider that the program wanted first, if it named one.
    asked: str
    threads: int
    spins: bool
    processes: int
    loads: int
    load_ms: float
    calls: int
    total_ms: float
    # The first call of each session. These are part of `calls` and `total_ms`.
    first_calls: int
    first_ms: float
    # The calls at a new shape; beside another call; just after another session's; and bound ones.
    new_shapes: int
    overlapped: int
    crowded: int
    bound: int
    # The time between its calls and the end of the load or call before each.
    between_ms: float
    # The calls that raised an error. These are part of `calls` and `total_ms` too.
    failed: int = 0
    failed_ms: float = 0.0
    # What the program had put into its options that a replay cannot have.
    unreplayed: list[str] = []
    # The name of its samples' folder within KEPT_FOLDER, and how many there are.
    kept: str = ""
    kept_files: int = 0
    # Whether the model itself is in that folder too, as it had no lasting file.
    kept_model: bool = False
    # The share of its time that was at shapes of which a sample was kept.
    covered: float = 0.0
    # Whether a call takes what an earlier one returned.
    has_state: bool = False
    # The program's interpreter if it is not onnxprof's, and what else `tune` needs to be told.
    python: str = ""
    tune_flags: str = ""
    # The indices of its replay in the measurements, and of the same samples in batches.
    replay: int | None = None
    batched: int | None = None
    # Whether the user's options made the replay differ from the program's own settings.
    overridden: bool = False


class Program(Struct, omit_defaults=True):
    command: str
    wall_ms: float
    # The time in loads and calls. Within a process, calls that overlap count once.
    inside_ms: float
    recorder_ms: float
    # The most processes that were using the runtime at one time.
    side_by_side: int
    uses: list[Use]
    # Its exit status. Below 0, the signal that killed it.
    status: int = 0
    stopped: bool = False
    # The folder that holds KEPT_FOLDER.
    folder: str = ""

    @property
    def failed(self) -> bool:
        return bool(self.status) and not self.stopped
