"""Sums up a site's audit log, and compares it with what a server received."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator

from twopfl_flwr.deploy.code import Json
from twopfl_flwr.errors import TwopflError, listing
from twopfl_flwr.privacy import accounting
from twopfl_flwr.privacy.accounting import POLICY_DELTA, Ledger
from twopfl_flwr.privacy.audit import AuditLog, Entry


def summarise(log: AuditLog) -> Iterator[str]:
    by_run = defaultdict[int, list[Entry]](list)
    for entry in log.entries():
        if "run" in entry:
            by_run[entry["run"]].append(entry)
        else:
            yield f"{entry['time']} {entry['event']} {entry['approval']}"
    for run, entries in by_run.items():
        yield f"Job {run}, from {entries[0]['time']} to {entries[-1]['time']}"
        yield from _job(entries)
    if not by_run:
        yield "No job has come to this site."


def spent(ledger: Ledger) -> str | None:
    if not (costs := ledger.costs()):
        return None
    total = accounting.epsilon(sum(costs.values()), POLICY_DELTA)
    return (
        f"Jobs with privacy.epsilon have spent ε = {total:.3g} in all, at δ = {POLICY_DELTA:g}. "
        "That does not cover any other job."
    )


def check_chain(log: AuditLog) -> None:
    if breaks := log.breaks():
        raise TwopflError(
            f"{log.path} was changed or damaged just before line {listing(map(str, breaks))}. "
            "Compare it with a backup."
        )


def reconcile(log: AuditLog, server: AuditLog, site: str) -> str:
    """Raises unless each reply that the server has from this site is in the site's log."""
    received = [entry for entry in server.entries() if entry.get("site") == site]
    if not received:
        raise TwopflError(f"{server.path} holds no reply of {site}. Give a run's replies.jsonl.")
    sent = {entry["hash"] for entry in log.entries() if entry["event"] == "reply"}
    if unknown := [entry["time"] for entry in received if entry["hash"] not in sent]:
        raise TwopflError(
            f"The server received {len(unknown)} replies from {site} that are not in its log, at "
            f"{listing(unknown)}. Lines were lost, or another machine has this site's key."
        )
    return f"All {len(received):,} replies that the server received from {site} are in its log."


def headline(settings: Json) -> str:
    """As JSON, since the words are the coordinator's and could hold a terminal's escapes."""
    words = {
        key: part.get("target") or part.get("name") if isinstance(part, dict) else part
        for key in ("method", "model", "rounds", "out")
        for part in [settings.get(key)]
    }
    return " ".join(f"{key}={json.dumps(value)}" for key, value in words.items())


def _job(entries: list[Entry]) -> Iterator[str]:
    jobs = [entry for entry in entries if entry["event"] == "job"]
    yield from dict.fromkeys(f"  {headline(job['settings'])}" for job in jobs)
    yield from dict.fromkeys(f"  Code: {job['code']}" for job in jobs)
    replies = [entry for entry in entries if entry["event"] == "reply"]
    sizes, counts = Counter[str](), Counter[str]()
    for reply in replies:
        sizes.update(reply["fields"])
        counts.update(reply["fields"].keys())
    seconds = sum(reply["seconds"] for reply in replies)
    yield f"  {len(replies):,} replies, {sizes.total():,} bytes, {seconds:,.0f} s of work"
    errors = Counter(
        f"refused by rule {reply['rule']}" if "rule" in reply else f"error {reply['error']}"
        for reply in replies
        if "error" in reply
    )
    yield from (f"    {error}: in {count:,}" for error, count in errors.items())
    yield from (f"    {name}: in {counts[name]:,}, {size:,} bytes" for name, size in sizes.items())
