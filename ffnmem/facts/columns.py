"""Which heading of a table means which column."""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

from ffnmem.validation import check_choice

_OTHER_NAMES = {
    "prompt": "prompts question 提示 提示词 提示詞 提示语 提示語 问题 問題 题目 題目 模板",
    "answer": "答案 回答 原答案 旧答案 舊答案 正确答案 正確答案",
    "subject": "subjects 主语 主語 主詞 主体 主體 实体 實體",
    "relation": "relations 关系 關係",
    "paraphrases": "paraphrase 改写 改寫 改述 复述 複述 同义句 同義句",
    "aliases": "alias answer_aliases 别名 別名",
    "against": "",
    "language": "lang 语言 語言 语种 語種",
    "id": "fact_id 编号 編號 标识 標識",
    "new_answer": "新答案 新回答",
    "new_aliases": "new_alias",
    "neighbors": "neighbor neighbours neighbour 邻居 鄰居 邻近提示 鄰近提示",
    "text": "content sentence paragraph context 文本 正文 内容 內容 句子 段落",
}
_STANDARD = {
    name.replace("_", ""): standard
    for standard, others in _OTHER_NAMES.items()
    for name in [standard, *others.split()]
}
_LISTS = ("paraphrases", "aliases", "new_aliases", "neighbors")
# These headings often mean something else, so they count only if the table lacks the standard column.
STAND_INS = {"question", "content", "sentence", "paragraph", "context"}


@lru_cache(maxsize=1024)
def column_name(heading: str) -> str:
    """A heading's standard name, whatever its case and spacing. "Paraphrase 2" is one of `paraphrases`."""
    plain = re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", heading).lower())
    if (numbered := _STANDARD.get(plain.rstrip("0123456789"))) in _LISTS:
        return str(numbered)
    return _STANDARD.get(plain, heading.strip())


@dataclass(frozen=True)
class Header:
    """How to recognise a table's header row.

    It must name every column of one of the `accepted` sets, and every heading in `chose`, which is the
    user's `columns=` mapping from standard names to their own headings.
    """

    accepted: Sequence[set[str]]
    chose: Mapping[str, str] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.chose, Mapping | None):
            raise ValueError(f'columns must be a dict such as {{"answer": "Ans"}}, not {self.chose!r:.60}.')
        for column in self.chose or ():
            check_choice("key of columns", column, _OTHER_NAMES)

    def read_as(self, heading: str) -> list[str]:
        """The columns that a heading stands for: none, if the user chose another heading in its place."""
        if not self.chose:
            return [heading]
        own = heading.strip().casefold()
        chosen = [column for column, given in self.chose.items() if str(given).strip().casefold() == own]
        return chosen or ([] if column_name(heading) in self.chose else [heading])

    def fits(self, headings: Iterable[object]) -> bool:
        columns = {column_name(name) for heading in headings for name in self.read_as(str(heading))}
        return columns >= set(self.chose or ()) and any(columns >= needed for needed in self.accepted)

    def missing(self, found: Iterable[object]) -> str:
        """The error message for a table in which no row is a header."""
        needed = sorted(self.accepted[0], reverse=True)
        wanted = dict(zip(needed, needed, strict=True)) | dict(self.chose or {})
        return (
            f"expected the columns {' and '.join(map(str, wanted.values()))}, but found "
            f"{[str(heading) for heading in found if heading]!r:.200}. Say which is which with "
            f"columns={dict.fromkeys(needed, 'HEADING')} or --columns {'=HEADING,'.join(needed)}=HEADING."
        )
