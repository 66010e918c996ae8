"""DailyDialog (Li et al., IJCNLP 2017): one dialogue a line, each turn ended by `__eou__`."""

from collections.abc import Iterator

from bison_jax.config import DataConfig
from bison_jax.data import archives, download, files
from bison_jax.data.examples import Example, Request
from bison_jax.errors import UserError
from bison_jax.scoring import bleu
from bison_jax.tasks.base import Task
from bison_jax.tasks.conversation import Conversation, Source
from bison_jax.tasks.splits import Splits, paths

ADDRESSES = (
    download.Address(
        "https://aclanthology.org/attachments/I17-1099.Datasets.zip",
        "2de93416a95060057d8b95ef9e2ab9b17a317906f1e352414001a1887f081193",
    ),
    download.Address(
        "https://web.archive.org/web/20220516002703id_/"
        "http://yanran.li/files/ijcnlp_dailydialog.zip",
        "c641e88cbf21fd7c1b57289387f9107d33fe8685a2b37fe8066b82776535ea89",
    ),
)
_FILES = {
    "train": "dialogues_train.txt",
    "dev": "dialogues_validation.txt",
    "test": "dialogues_test.txt",
}


def locate(split: str) -> str:
    return download.locate("dailydialog", _FILES[split], ADDRESSES)


def read(path: str, request: Request) -> Iterator[Example]:
    """The last turn is the target, and the turns before it are the source."""
    text, name = archives.read_text(path, _FILES[request.split], request.encoding, _FILES.values())
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        turns = [turn.strip() for turn in line.split("__eou__") if turn.strip()]
        if len(turns) < 2:
            raise UserError(
                f"{name}, line {number}: a dialogue needs two turns or more, each ended by "
                "__eou__. Plain lines are read with --task pairs."
            )
        files.checked_text(line, f"{name}, line {number}")
        for reply in range(1 if request.every_turn else len(turns) - 1, len(turns)):
            yield Example(" ".join(turns[:reply]), turns[reply])


def _splits(data: DataConfig) -> Splits:
    splits = {}
    for split, path in paths(data).items():
        request = Request(
            split, encoding=data.encoding, every_turn=data.every_turn and split == "train"
        )
        splits[split] = list(read(path or locate(split), request))
    return splits


def _conversation(columns: list[str]) -> Conversation:
    turns: list[str] = []
    while True:
        turns.append((yield "you"))
        turns.append((yield Source(" ".join(turns))))


TASK = Task(
    title="DailyDialog",
    read=read,
    splits=_splits,
    metrics=bleu.token_scores,
    selection="precision_4",
    keep_source_end=True,
    extensions=(".txt", ".zip", ""),
    conversation=_conversation,
)
