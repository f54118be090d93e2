from pathlib import Path
from typing import Annotated

import typer

from ..errors import UserError
from . import options
from .output import new_folder, progress_bar, save_and_print


def validate(
    context: typer.Context,
    num_questions: options.NumQuestions = 1319, num_shots: options.NumShots = 5,
    max_new_tokens: options.MaxNewTokens = 512, parallel: options.Parallel = 128, data_path: options.DataPath = None,
    min_accuracy: options.MinAccuracy = None,
    margin: Annotated[float, typer.Option(min=0, max=100, help="Points that ours may lie below stock.")] = 2,
    max_drift: Annotated[float | None, typer.Option(min=0, help="The drift that always passes.")] = None,
    transformers: Annotated[bool, typer.Option(help="Judge against transformers, on the CPU.")] = True,
    output: Annotated[Path | None, typer.Option(help="A new folder for the reports, records and logs.")] = None,
    port: Annotated[int, typer.Option(min=0, max=65535, help="By default, any free one.")] = 0,
    timeout: options.Timeout = 1800,
    startup_timeout: Annotated[float, typer.Option(min=1, help="Seconds for a server to become ready.")] = 1800,
    json: options.Json = False, stop_at_new_question: options.StopAtNewQuestion = False,
) -> None:  # fmt: skip
    """Prove that the plugin has not hurt a model: sglang-amd validate MODEL (SGLang's flags).

    SGLANG_API_KEY or --api-key locks its servers. Exits 0 if passed, 1 if failed, 2 if it could not be judged.
    """
    asked = options.SglangFlags(context.args)
    from ..accuracy.gsm8k.dataset import load_problems
    from ..accuracy.gsm8k.run import Protocol, check_enough
    from ..accuracy.validation import report
    from ..accuracy.validation.validate import KNOWN_FLOORS, Validation
    from ..hardware.environment import sglang_problem, shut_out_problem, versions
    from ..hardware.machine import Machine

    if problem := shut_out_problem() or sglang_problem():
        raise UserError(problem)
    for line in asked.rewrites:
        typer.echo(line, err=True)
    problems = load_problems(data_path)
    protocol = Protocol(num_questions, num_shots, max_new_tokens, 0.0, parallel, timeout, stop_at_new_question)
    check_enough(problems, protocol)
    known_floor, note = KNOWN_FLOORS.get(Path(asked.model).name.lower(), (None, ""))
    validation = Validation(
        asked.model, asked.flags, problems, protocol, known_floor if min_accuracy is None else min_accuracy, margin,
        max_drift, transformers, new_folder(output, "amd-validation"), port, startup_timeout, progress_bar,
    )  # fmt: skip
    validation.run()
    result = report.as_dict(validation, versions(Machine.detect()), [note] if note else [])
    save_and_print(validation.folder, result, report.as_markdown(result), json)
    if not json:
        typer.echo(f"Reports, records and logs: {validation.folder}")
    raise typer.Exit(validation.verdict)
