"""DailyDialog (Li et al., IJCNLP 2017) has one dialogue a line. `__eou__` ends each turn."""

from collections.abc import Iterator

from bison_jax.config import DataConfig
from bison_jax.data import archives, download, files
from bison_jax.data.examples import Example, ReadRequest
from bison_jax.errors import UserError
from bison_jax.scoring import bleu
from bison_jax.tasks.base import Task
from bison_jax.tasks.conversation import Conversation, SourceText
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
    """Returns the path to read a split from, after downloading the data set if need be."""
    return download.locate("dailydialog", _FILES[split], ADDRESSES)


def read(path: str, request: ReadRequest) -> Iterator[Example]:
    """Yields each dialogue's last turn as a target, with the turns before it as the source.

    With `request.every_turn`, each turn but the first is a target.
    """
    text, name = archives.read_text(path, _FILES[request.split], request.encoding, _FILES.values())
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        place = f"{name}, line {number}"
        turns = [turn.strip() for turn in line.split("__eou__") if turn.strip()]
        if len(turns) < 2:
            raise UserError(
                f"{place}: a dialogue needs two turns or more, each ended by "
                "__eou__. Plain lines are read with --task pairs."
            )
        files.checked_text(line, place)
        first_target = 1 if request.every_turn else len(turns) - 1
        for index in range(first_target, len(turns)):
            yield Example(source=" ".join(turns[:index]), target=turns[index])


def _splits(data: DataConfig) -> Splits:
    splits = {}
    for split, path in paths(data).items():
        every_turn = data.every_turn and split == "train"
        request = ReadRequest(split, encoding=data.encoding, every_turn=every_turn)
        splits[split] = list(read(path or locate(split), request))
    return splits


def _conversation(columns: list[str]) -> Conversation:
    """Lets the user and the model take turns. The source is all that has been said."""
    turns = []
    while True:
        message = yield "you"
        turns.append(message)
        answer = yield SourceText(" ".join(turns))
        turns.append(answer)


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
