"""A program that uploads to the MLflow run that it is given. Each line of its input is a job, and an empty one ends it.

It prints the first failure, after which it only clears the files away.
"""

import json
import shutil
import sys
from contextlib import suppress


def main(run_id: str) -> None:
    to_sink, sys.stdout = sys.stdout, sys.stderr
    from mlflow import MlflowClient

    client, has_failed = MlflowClient(), False
    tags_sent: dict[str, str] = {}
    while line := sys.stdin.readline().strip():
        job = json.loads(line)
        try:
            if not has_failed:
                for name, value in job["tags"].items() - tags_sent.items():
                    client.set_tag(run_id, name, value, synchronous=True)
                tags_sent = job["tags"]
                client.log_artifacts(run_id, job["folder"], job["path"])
        except Exception as error:
            has_failed = True
            with suppress(OSError):  # the training may be over
                print(f"{type(error).__name__}: {error}"[:300], file=to_sink, flush=True)
        finally:
            shutil.rmtree(job["folder"], ignore_errors=True)


if __name__ == "__main__":
    main(sys.argv[1])
