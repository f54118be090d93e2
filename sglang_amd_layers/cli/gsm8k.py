from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from . import options
from .output import print_json, print_line, progress_bar


def gsm8k(
    num_questions: options.NumQuestions = 200, num_shots: options.NumShots = 5,
    max_new_tokens: options.MaxNewTokens = 512, parallel: options.Parallel = 128,
    temperature: Annotated[float, typer.Option(min=0, help="Published scores use 0.")] = 0.0,
    host: options.Host = "127.0.0.1", port: options.Port = 30000, data_path: options.DataPath = None,
    min_accuracy: options.MinAccuracy = None, timeout: options.Timeout = 1800,
    records: Annotated[Path | None, typer.Option(help="The file of answers. By default, in the cache.")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on with --records, or with the last like run.")] = False,
    json: options.Json = False, stop_at_new_question: options.StopAtNewQuestion = False,
    api_key: options.ApiKey = None,
) -> None:  # fmt: skip
    """Score a running server on GSM8K. Exits 0 if passed, 1 if under --min-accuracy, 2 if it could not be judged."""
    from ..accuracy.gsm8k.dataset import load_problems
    from ..accuracy.gsm8k.run import Protocol, run
    from ..server.client import Client, base_url

    client = Client(base_url(host, port), api_key)
    problems = load_problems(data_path)
    protocol = Protocol(num_questions, num_shots, max_new_tokens, temperature, parallel, timeout, stop_at_new_question)
    client.get("/model_info")  # So that a dead server gets one line, with no progress bar before it.
    with progress_bar("GSM8K", min(num_questions, len(problems))) as advance:
        score = run(client, problems, protocol, records, resume, advance)
    verdict = score.against(min_accuracy)
    if score.warning:
        typer.echo(score.warning, err=True)
    if json:
        print_json({"format": 1, **asdict(score), "verdict": verdict.label})
        raise typer.Exit(verdict)
    typer.echo(f"Accuracy: {score.accuracy:.3f}\nInvalid: {score.invalid:.3f}\nLatency: {score.latency:.3f} s")
    typer.echo(f"Output throughput: {score.output_throughput:.3f} token/s")
    low, high = score.accuracy_interval
    typer.echo(f"95% interval: {low:.3f} to {high:.3f}, over {score.questions} questions")
    if score.strict_interval:
        low, high = score.strict_interval
        strict = f"{score.strict_accuracy:.3f} ({low:.3f} to {high:.3f})"
        typer.echo(f"Strict score: {strict}, over {score.strict_questions} that are not shots")
    typer.echo(f"Truncated: {score.truncated}\nCut short: {score.cut}")
    typer.echo(f"Failed requests: {score.errors}\nRecords: {score.records}")
    if score.errors:
        print_line(f"Not judged, because requests failed ({score.first_error}). Ask them again with --resume.")
    elif min_accuracy is not None:
        typer.echo(f"{verdict.label.capitalize()}, against a floor of {min_accuracy:g}.")
    raise typer.Exit(verdict)
