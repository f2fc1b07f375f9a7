"""`Report`: what the TPU compiler made of a training step."""

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class Report:
    """The result of `preflight`. Sizes are bytes on one chip. It prints as a table.

    Attributes:
        topology: The slice that the step was compiled for.
        chips: How many of its chips share the tables.
        fits: Whether the step fits a chip's memory. The rest of the model is not counted.
        in_place: Whether no table is copied or laid out anew. None if the step does not fit, since the compiler
            then gives no program.
        bytes_per_chip: All that the step needs: tables, slots, inputs, activations, temporaries and code.
        table_bytes: The share of the tables and their slots, padding included.
        temp_bytes: The share of temporaries.
        excess_bytes: By how much the step does not fit, or 0.
        collectives: The bytes that each kind of collective delivers in a step.
        hlo: The optimized program as text, or "" if the step does not fit.

    Example:
        >>> table = te.Embedding(1_000_000, 128, optimizer=te.SGD(), device="meta")
        >>> report = te.preflight(table, torch.arange(256), "v5p")
        >>> report.fits, report.in_place
        (True, True)
    """

    topology: str
    chips: int
    fits: bool
    in_place: bool | None
    bytes_per_chip: int
    table_bytes: int
    temp_bytes: int
    excess_bytes: int = 0
    collectives: dict[str, int] = field(default_factory=dict)
    hlo: str = field(default="", repr=False)

    def __str__(self) -> str:
        rows = [
            ("topology", f"{self.topology}, " + (f"sharded over {self.chips} chips" if self.chips > 1 else "one chip")),
            ("fits", "yes" if self.fits else f"NO, over by {_size(self.excess_bytes)}"),
            ("in place", {True: "yes", False: "NO", None: "unknown"}[self.in_place]),
            ("memory per chip", _size(self.bytes_per_chip)),
            ("  tables and slots", _size(self.table_bytes)),
            ("  temporaries", _size(self.temp_bytes)),
            *((f"{kind} per chip", _size(count)) for kind, count in sorted(self.collectives.items())),
        ]
        width = max(len(label) for label, _ in rows)
        return "\n".join(f"{label:<{width}}  {value}" for label, value in rows)


def _size(count: int) -> str:
    return f"{count / 2**30:.2f} GiB" if count >= 2**30 else f"{count / 2**20:.2f} MiB"
