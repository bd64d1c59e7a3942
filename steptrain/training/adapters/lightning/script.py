"""Noticing a file that calls Trainer.fit as it is imported, where Lightning itself would train in every step."""

import ast
import contextlib
from pathlib import Path

from steptrain.errors import InputError


def refuse_fit_on_import(file: Path, class_name: str) -> None:
    """Read from the source, since by the time that it is imported it has trained."""
    body: list[ast.stmt] = []
    with contextlib.suppress(OSError, SyntaxError, ValueError):  # importing it says more
        source = file.read_bytes()
        body = ast.parse(source).body if b"LightningModule" in source else []
    bases = [base for each in body if isinstance(each, ast.ClassDef) and each.name == class_name for base in each.bases]
    if not any(ast.unparse(base).endswith("LightningModule") for base in bases):
        return
    assigned = [each for each in body if isinstance(each, ast.Assign) and _makes_trainer(each.value)]
    trainers = {ast.unparse(target) for each in assigned for target in each.targets}
    for statement in body:
        match statement:
            case ast.Expr(ast.Call(ast.Attribute(on, "fit"))) if _makes_trainer(on) or ast.unparse(on) in trainers:
                raise InputError(
                    f"{file.name} line {statement.lineno}: Trainer.fit would run whenever the file is imported. "
                    'Put it under `if __name__ == "__main__":`',
                    field="recipe.name",
                )


def _makes_trainer(value: ast.expr) -> bool:
    return isinstance(value, ast.Call) and ast.unparse(value.func).rpartition(".")[2] == "Trainer"
