"""Git repositories for `ab` to take revisions from."""

import subprocess


def git(folder, *arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    return subprocess.run(["git", *identity, *arguments], cwd=folder, check=True, capture_output=True, text=True).stdout


def commit_all(folder):
    for step in (["init", "-q"], ["add", "-A"], ["commit", "-qm", "first"]):
        git(folder, *step)
