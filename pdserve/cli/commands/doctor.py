"""`pdserve doctor`: what this machine offers, and what to do about what it lacks."""

import typer

from pdserve.cli.settings.options import IbDevice, JsonFile, save_json


def doctor(ib_device: IbDevice = None, json_file: JsonFile = None) -> None:
    """Check GPUs, Triton's compiler, RDMA, locked memory and each transport. Exits 1 on a problem."""
    from rich.table import Table

    from pdserve.cli.diagnosis import diagnose
    from pdserve.common.system.console import plain_console

    with plain_console(stderr=True).status("Trying each transport"):
        diagnosis = diagnose(ib_device)
    save_json(json_file, diagnosis)
    table = Table("check", "status", "finding", box=None, pad_edge=False)
    for check in diagnosis.checks:
        table.add_row(check.subject, check.status, check.detail)
        if check.remedy:
            table.add_row("", "", f"-> {check.remedy}")
    plain_console().print(table)
    if any(check.status == "problem" for check in diagnosis.checks):
        raise typer.Exit(1)
