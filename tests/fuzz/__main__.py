"""`python -m tests.fuzz`: floods, then every target under atheris, which is guided by coverage."""

import argparse
import random
import subprocess
import sys
import tempfile
from pathlib import Path

INPUT_BYTES = 256
LIMITS = ["-timeout=20", "-rss_limit_mb=1024", f"-max_len={INPUT_BYTES}", "-len_control=0"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=20, help="for each target")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--target", help="only this one, with libFuzzer's own output")
    parser.add_argument("--replay", type=Path, help="an input that was saved when --target failed")
    options = parser.parse_args()
    if options.target and not options.replay:
        return fuzz(options.target, options.seconds, options.seed)
    from tests.fuzz import floods, targets

    if options.replay:
        return getattr(targets, options.target)(options.replay.read_bytes())
    failures = [*floods.floods()]
    print(*failures or ["No frame costs more among many than among few."], sep="\n", flush=True)
    for target in targets.TARGETS:
        # libFuzzer ends the process that it runs in.
        command = [sys.executable, "-m", __package__, *sys.argv[1:], "--target", target.__name__]
        run = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        lines = run.stdout.decode(errors="replace").splitlines()
        print(
            f"{target.__name__}:", *lines[-40 if run.returncode else -1 :], sep="\n  ", flush=True
        )
        failures += [target] if run.returncode else []
    return bool(failures)


def fuzz(name, seconds, seed):
    import atheris

    from tests.fuzz import dialects, targets

    dialects.subjects()
    for module_name, module in list(sys.modules.items()):
        if module_name.startswith(targets.PARSERS):
            for owner in (module, *(v for v in vars(module).values() if isinstance(v, type))):
                for value in vars(owner).values():
                    if hasattr(value, "__code__") and value.__module__ == module_name:
                        atheris.instrument_func(value)
    folder = Path(tempfile.gettempdir(), "pullcord-fuzz", name)
    folder.mkdir(parents=True, exist_ok=True)
    for index in range(50):
        (folder / f"seed{index}").write_bytes(random.Random(index).randbytes(INPUT_BYTES))
    flags = [f"-seed={seed}", f"-max_total_time={seconds}", f"-artifact_prefix={folder}-"]
    atheris.Setup([name, str(folder), *flags, *LIMITS], getattr(targets, name))
    atheris.Fuzz()


if __name__ == "__main__":
    sys.exit(main())
