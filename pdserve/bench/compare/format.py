"""The file that `bench compare` writes, and the ratios in it."""

from msgspec import Struct

from pdserve.bench.results.format import Slo, Summary

RUN_AGAIN = "They are cached now, so run the command again"


class PowerUse(Struct):
    """Means of nvidia-smi's readings during a measurement. A figure that the card withholds is null."""

    readings: int
    watts: float | None
    sm_mhz: float | None
    memory_mhz: float | None


class Machine(Struct):
    cores: int
    card: str | None = None  # this and the rest are nvidia-smi's
    driver: str | None = None
    power_limit_watts: float | None = None
    max_sm_mhz: float | None = None


class NumberFormats(Struct):
    """As the engine reported them once it had loaded."""

    dtype: str
    kv_dtype: str
    quantization: str

    def is_like(self, other: "NumberFormats") -> bool:
        """The engines have different names for one format of weights, but load the same checkpoint."""
        ours, theirs = ((each.dtype, each.kv_dtype, each.quantization == "none") for each in (self, other))
        return ours == theirs

    def __str__(self) -> str:
        weights = "" if self.quantization == "none" else f", {self.quantization} weights"
        return f"{self.dtype}{weights}, {self.kv_dtype} KV"


class SuiteRow(Struct):
    row: str
    unit: str
    tok_s: float
    seconds: float
    power: PowerUse | None
    experts_touched: float | None  # pdserve's: by a layer in a step
    distinct_tokens: int | None  # vLLM's: few of them mean that it touched few experts
    compiled_kernels: int = 0  # while it was timed


class SweepPoint(Struct):
    load: float  # requests/s, or concurrency
    passed: bool
    summary: Summary
    power: PowerUse | None
    compiled_kernels: int = 0


class SweepOutcome(Struct):
    unit: str
    slo: Slo
    max_load: float | None  # the highest that met the SLOs, with no failing one below it
    bracketed: bool  # a higher load was seen to fail
    points: list[SweepPoint]
    warnings: list[str]

    @property
    def fault(self) -> str | None:
        """Why the first load that was missed says nothing about the server's speed."""
        missed = next((point for point in self.points if not point.passed), None)
        if missed and missed.summary.failed > missed.summary.refused:
            return "answered requests with errors"
        if missed and missed.compiled_kernels:
            return f"compiled {missed.compiled_kernels} kernels under load. {RUN_AGAIN}"
        return None


class SideResult(Struct):
    version: str
    torch: str
    device: str
    precision: NumberFormats
    flags: list[str]
    start_up_seconds: float
    rows: list[SuiteRow]
    sweep: SweepOutcome | None = None
    ranks: int = 1


class CompareResult(Struct, kw_only=True):
    format: str = "pdserve.bench.compare"
    version: int = 1
    started_at: str
    model: str
    machine: Machine
    sides: dict[str, SideResult] = {}  # under pdserve and vLLM
    ratios: dict[str, float] = {}  # pdserve's figure over vLLM's: by row, and under `sweep`
    problems: list[str] = []  # why a side, a sweep or the ratios are missing

    def add_ratios(self) -> None:
        """Only where both sides did like work."""
        if len(self.sides) < 2:
            return
        ours, theirs = self.sides["pdserve"], self.sides["vLLM"]
        if ours.device != theirs.device:
            self.problems.append(f"No ratios: pdserve ran on {ours.device}, and vLLM on {theirs.device}.")
        elif not ours.precision.is_like(theirs.precision):
            self.problems.append(f"No ratios: pdserve ran in {ours.precision}; vLLM in {theirs.precision}.")
        elif ours.ranks != theirs.ranks:
            self.problems.append(f"No ratios: pdserve had {ours.ranks} ranks, and vLLM {theirs.ranks}.")
        else:
            for our, their in zip(ours.rows, theirs.rows, strict=True):
                if count := their.compiled_kernels:
                    self.problems.append(
                        f"No ratio for {our.row}: vLLM compiled {count} kernels. {RUN_AGAIN}."
                    )
                else:
                    self.ratios[our.row] = our.tok_s / their.tok_s
            self._add_sweep_ratio()

    def _add_sweep_ratio(self) -> None:
        limits = {}
        for name, side in self.sides.items():
            if side.sweep and side.sweep.fault:
                self.problems.append(f"No ratio for the sweep: {name} {side.sweep.fault}.")
            elif side.sweep and side.sweep.bracketed and side.sweep.max_load:  # otherwise it is only a bound
                limits[name] = side.sweep.max_load
        if len(limits) == 2:
            self.ratios["sweep"] = limits["pdserve"] / limits["vLLM"]
