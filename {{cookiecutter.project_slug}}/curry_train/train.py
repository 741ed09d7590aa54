"""Build, initialize, check, then train: python -m curry_train.train [key=value ...]"""

import sys
import time
from contextlib import closing, nullcontext
from dataclasses import asdict
from typing import Any

from tqdm import tqdm

from curry_train.build import Setup, build, parse
from curry_train.cli import launch
from curry_train.infra.core.world import join
from curry_train.infra.findings import PreflightError
from curry_train.infra.progress import Progress, signals_deferred
from curry_train.infra.run import Run, open_run
from curry_train.infra.task import validate
from curry_train.infra.watch import watching


def train(raw: dict[str, Any]) -> dict[str, Any]:
    """Returns the best validation metrics, for a sweep to rank."""
    config = parse(raw)
    label = config.task["_target_"].rpartition(".")[2].lower()
    with join(config.trainer.device) as world, open_run(raw, label, world) as run:
        setup = build(config, world, run.resumed)
        world.from_main(lambda: prepare(setup, run))
        if config.preflight.only:
            return {}
        start = time.perf_counter()
        progress = fit(setup, run)
        best = ", ".join(f"{name} {value:.4g}" for name, value in progress.best.items())
        print(f"trained to step {progress.step} in {time.perf_counter() - start:.1f} s on {world.device.type}")
        print(f"best at step {progress.best_step}: {best}\nrun folder: {run.folder}")
        return {"score": config.trainer.score(progress.best), "best": progress.best} if progress.best else {}


def prepare(setup: Setup, run: Run) -> None:
    """Initialize and check the model. No optimizer step is taken unless this returns."""
    plan, options = setup.initialize(), setup.config.preflight
    report = setup.preflight() if options.enabled or options.only else None
    if report and report.passed:
        setup.try_validation()
        report.print()
    run.begin(report, plan.rows, next(iter(setup.loader(setup.train))))
    if report and (options.only or not report.passed):
        print(f"report: {run.folder / 'report.html'}")
    if report and not report.passed:
        raise PreflightError(report)


def fit(setup: Setup, run: Run) -> Progress:
    options, world, engine, progress = setup.config.trainer, setup.world, setup.engine(), Progress()
    if run.resumed:
        engine.restore(run.resumed)
        progress, run.resumed = Progress(**run.resumed["progress"]), None
        print(f"resuming after step {progress.step}")
    steps = range(progress.step + 1, 0 if progress.out_of(options.patience) else options.max_steps + 1)
    stream = setup.train.steps(steps, options.batch_size, options.accumulate, world)
    bar = tqdm(total=options.max_steps, initial=progress.step, unit="step", disable=world.rank > 0 or None)
    pending = []  # results stay on the device until something is due
    with bar, closing(stream), signals_deferred() as signals:
        for step, batches in zip(steps, stream):
            watch = run.tracked and (step == 1 or step % options.watch_every == 0)
            with watching(engine, batches[0], step, run.tracker) if watch else nullcontext():
                pending.append(engine.step(step, batches))
            progress.step, last = step, step == options.max_steps
            signalled = world.any(bool(signals))
            log, check, save = (
                last or step % n == 0 for n in (options.log_every, options.validate_every, options.checkpoint_every)
            )
            if not (log or check or save or signalled):
                continue

            bar.update(len(pending))
            progress.review(pending, engine, setup.train)
            row, best = {}, False
            if log or check:
                row = {"step": step, **progress.row(), "lr": engine.optimizer.param_groups[0]["lr"]}
            if check:
                engine.settle()
                metrics = validate(setup.task, setup.model, setup.val, setup.part_size, world)
                engine.settle()
                row, best = row | metrics, progress.improved(metrics, options)
                bar.set_postfix({name: f"{value:.4g}" for name, value in metrics.items()}, refresh=False)
            if row:
                run.log(row)
            stop = signalled or progress.out_of(options.patience)
            latest = (save or stop) and progress.healthy
            if best or latest:
                state = engine.state() | {"step": step, "progress": asdict(progress), "facts": setup.task.facts}
                run.save(state, best, latest)
            if signalled:
                print(f"stopped by a signal after step {step}; to go on, add resume=latest run_dir={run.folder}")
                sys.exit(128 + (signals[0] if signals else 15))
            if stop:
                break
    return progress


def main() -> None:
    launch(train, "train")


if __name__ == "__main__":
    main()
