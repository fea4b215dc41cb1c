"""BEIR folders and TREC files: queries, a corpus, relevance judgements and a retriever's run."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa

from uqtool.data.labels import cell_text
from uqtool.data.names import SPLIT_NAMES, split_name
from uqtool.data.numbers import is_number
from uqtool.data.readers.delimited import read_text
from uqtool.data.readers.folders import visible
from uqtool.data.table import Table
from uqtool.errors import InputError
from uqtool.messages import listing, note, percent
from uqtool.storage.places import TABLE_SUFFIXES

NAMES = {
    "queries": re.compile(r"(queries|topics)"),
    "corpus": re.compile(r"(corpus|collection|passages|docs|documents)"),
    "run": re.compile(r"(.*[._-])?(run|trec)(?![a-z])"),
}
ID_NAMES = ("_id", "id", "docid", "doc_id", "pid", "qid", "query_id")
TEXT_NAMES = ("text", "contents", "query", "passage")
JUDGED = [  # the columns of a query, a passage and a grade
    re.compile(each, re.IGNORECASE)
    for each in (
        r"(query|q|topic)[ _-]?id",
        r"(corpus|doc|document|passage|p)[ _-]?id|docno",
        r"score|relevance|rel|grade|label",
    )
]
PEEKED = 4096  # characters, in which a header stands
MOST_CANDIDATES = 100  # from the top of a run

Grades = dict[str, dict[str, int]]  # by query, and then by passage
Judgement = tuple[str, str | None, str | None, str | None]  # its place, then the three `JUDGED`


def open_layout(path: Path, reader: Any) -> dict[str, Callable[[], Table]] | None:
    """`path` is the folder, or one file of judgements or of a run in it."""
    folder = path if path.is_dir() else path.parents[int(path.parent.name == "qrels")]
    is_judged = "qrel" in path.name.lower() or path.parent.name == "qrels"
    if not (path.is_dir() or is_judged or path.suffix.lower() in (".run", ".trec")):
        return None
    entries = visible(folder)
    others = [x for x in entries if "qrel" not in x.name.lower()]
    found = {
        kind: [x for x in others if name.match(x.name.lower()) and x.is_file()]
        for kind, name in NAMES.items()
    }
    if not (found["queries"] and found["corpus"]):
        return None
    read = partial(_table, folder, found, reader)
    if not path.is_dir():
        return {"all": partial(read, path, None) if is_judged else partial(read, None, path)}
    judged = [x for x in entries if "qrel" in x.name.lower()]
    judged = [file for each in judged for file in (visible(each) if each.is_dir() else [each])]
    splits = {_split_of(each) or "all": each for each in judged}
    if len(splits) < len(judged):
        raise InputError(
            f"{folder} has the judgements {listing(x.name for x in judged)}. Pass one."
        )
    if len(judged) < 2:
        return {"all": partial(read, next(iter(judged), None), None)}
    return {name: partial(read, file, None) for name, file in splits.items()}


def _split_of(file: Path) -> str | None:
    words = re.findall("[a-z]+", file.name.lower())
    return next((split_name(each) for each in words if each in SPLIT_NAMES), None)


def _only(files: list[Path], split: str | None) -> Path:
    found = [each for each in files if _split_of(each) == split] or files
    if found[1:]:
        raise InputError(f"Of {listing(found)}, only one can be read. Move the others.")
    return found[0]


def _table(
    folder: Path, found: dict[str, list[Path]], reader: Any, qrels: Path | None, run: Path | None
) -> Table:
    split = _split_of(qrels or run or folder)
    grades = _grades(qrels, reader) if qrels else {}
    if run or found["run"]:
        run = run or _only(found["run"], split)
        every = _run(run, reader.encoding)
        lists = {k: x for k, x in every.items() if k in grades or not qrels}
        if len(lists) < len(every):
            note(f"{run.name}: {len(every) - len(lists):,} queries with no judgement are left out.")
    elif any(grade <= 0 for each in grades.values() for grade in each.values()):
        lists = {query: list(each) for query, each in grades.items()}
    else:
        raise InputError(
            f"{folder} lists no irrelevant passages. Put your retriever's candidates beside them, "
            "as a TREC run named run.txt: a line has QUERY Q0 PASSAGE RANK SCORE TAG."
        )
    pairs = [(query, passage) for query, each in lists.items() for passage in each]
    if not pairs:
        raise InputError(f"No query of {run} is in {qrels}. Give a run of those queries.")
    columns: dict[str, list[Any]] = {}
    query_ids, passage_ids = zip(*pairs, strict=True)
    for name, kind, ids in (("query", "queries", query_ids), ("passage", "corpus", passage_ids)):
        texts = _texts(_only(found[kind], split), set(ids), reader)
        columns |= {f"{name}_id": list(ids), name: [texts[each] for each in ids]}
    if qrels:
        columns["label"] = [grades[query].get(passage, 0) for query, passage in pairs]
        if unjudged := sum(passage not in grades[query] for query, passage in pairs):
            note(
                f"{qrels.name}: {percent(unjudged / len(pairs))} of the candidates are unjudged, "
                "and count as irrelevant."
            )
    details = {"folder": folder, "file": qrels or run, "copied": ["query_id", "passage_id"]}
    return Table.of(str(qrels or run), pa.table(columns), **details)


def _fields(file: Path, encoding: str | None) -> Iterator[tuple[int, list[str]]]:
    for number, line in enumerate(read_text(file, encoding).split("\n"), start=1):
        if fields := line.strip().split("\t") if line.count("\t") > 1 else line.split():
            yield number, fields


def _grades(file: Path, reader: Any) -> Grades:
    grades: Grades = defaultdict(dict)
    for where, query, passage, grade in _named_grades(file, reader) or _bare_grades(file, reader):
        if not (query and passage and re.fullmatch(r"-?\d+", grade or "")):
            raise InputError(f"{where}: expected a query, a passage and a whole grade.")
        grades[query][passage] = int(grade or 0)
    return dict(grades)


def _named_grades(file: Path, reader: Any) -> Iterator[Judgement] | None:
    """With a header, as in BEIR, the judgements are a table like any other."""
    if (suffix := file.suffix.lower()) not in TABLE_SUFFIXES:
        return None
    is_binary = suffix in (".parquet", ".xlsx")
    if not (is_binary or JUDGED[0].search(read_text(file, reader.encoding, PEEKED))):
        return None
    table = reader.table([file])
    names = [next(filter(each.fullmatch, table.columns), None) for each in JUDGED]
    if None in names:
        return None
    cells = (map(cell_text, table.column(name).to_pylist()) for name in names)
    return zip(map(table.where, range(len(table))), *cells, strict=True)


def _bare_grades(file: Path, reader: Any) -> Iterator[Judgement]:
    """TREC has a query, an unused field, a passage and a grade. Others leave out the second."""
    for at, (number, fields) in enumerate(_fields(file, reader.encoding)):
        if at or is_number(fields[-1]):  # or else it is a header
            passage = fields[-2] if len(fields) in (3, 4) else None
            yield f"{file}, line {number}", fields[0], passage, cell_text(fields[-1])


def _run(file: Path, encoding: str | None) -> dict[str, list[str]]:
    """As in trec_eval, the score orders a list. MS MARCO's three fields have only a rank."""
    scores: dict[str, dict[str, float]] = defaultdict(dict)
    for number, fields in _fields(file, encoding):
        try:
            is_short = len(fields) == 3
            passage, score = (fields[1], f"-{fields[2]}") if is_short else (fields[2], fields[4])
            scores[fields[0]][passage] = float(score)
        except (IndexError, ValueError):
            raise InputError(
                f"{file}, line {number}: expected QUERY Q0 PASSAGE RANK SCORE TAG."
            ) from None
    if any(len(each) > MOST_CANDIDATES for each in scores.values()):
        note(f"{file.name}: the best {MOST_CANDIDATES} of each query's candidates are read.")
    return {
        k: sorted(x, key=x.__getitem__, reverse=True)[:MOST_CANDIDATES] for k, x in scores.items()
    }


def _texts(file: Path, wanted: set[str], reader: Any) -> dict[str, str]:
    """A corpus may have millions of passages, so only the wanted ones are kept."""
    found = {key: text for key, text in _records(file, reader) if key in wanted}
    if missing := wanted - found.keys():
        raise InputError(
            f"{file} lacks {len(missing):,} of the ids, such as {min(missing)!r}. Give the whole "
            "file."
        )
    return found


def _records(file: Path, reader: Any) -> Iterator[tuple[str, str]]:
    if file.suffix.lower() in (".tsv", ".txt"):  # with no quoting, and a header is never wanted
        for line in _lines(file, reader.encoding):
            first, _, rest = line.partition("\t")
            yield first.strip(), " ".join(rest.split())
        return
    records = (
        _json_lines(file, reader.encoding)
        if file.suffix.lower() == ".jsonl"
        else reader.open(file).scored_table().arrow.to_pylist()
    )
    for record in records:
        key = next((record[name] for name in ID_NAMES if name in record), None)
        text = next((record[name] for name in TEXT_NAMES if name in record), None)
        if key is None or text is None:
            raise InputError(f"{file}: every record needs an `_id` and a `text`.")
        yield cell_text(key) or "", f"{record.get('title') or ''} {text}".strip()


def _lines(file: Path, encoding: str | None) -> Iterator[str]:
    try:
        with file.open(encoding=encoding or "utf-8-sig", newline="\n") as lines:
            yield from lines
    except UnicodeError as error:
        raise InputError(f"{file} is not {encoding or 'UTF-8'}. Name its --encoding.") from error


def _json_lines(file: Path, encoding: str | None) -> Iterator[dict[str, Any]]:
    for number, line in enumerate(_lines(file, encoding), start=1):
        try:
            yield from [dict(json.loads(line))] if line.strip() else []
        except (ValueError, TypeError) as error:
            raise InputError(f"{file}, line {number}: this is no JSON object. Mend it.") from error
