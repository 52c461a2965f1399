"""Do edits of the FFN weights last, spare their neighbours, and change what the model says?"""

from _common import Study, launch
from _editing import sequence, single
from _editing.text import write_report

PARTS = (
    sequence.five_hundred,
    sequence.plain_stacking,
    sequence.one_at_a_time,
    single.rome,
    single.chinese,
    single.chat,
    single.consequences,
    single.circuit_layers,
)


def main(study: Study) -> None:
    write_report(study.run, {name: found for part in PARTS for name, found in part(study).items()})


if __name__ == "__main__":
    launch(main)
