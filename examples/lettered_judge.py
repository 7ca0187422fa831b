"""A judge of one's own: it answers with a letter, and is trained with a hinge loss."""

from torch import Tensor

from act.extend import DirectJudge


class Lettered(DirectJudge):
    question = "Which action is better? Answer A or B.\nA. {first}\nB. {second}"

    def answer(self, action: str, position: int) -> str:
        return "AB"[position]

    def loss(self, margins: Tensor) -> Tensor:
        return (2 - margins).clamp(min=0).mean()


JUDGE = Lettered()
