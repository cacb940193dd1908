"""Writes what rouge-score, sacrebleu and jiwer give for seeded texts in many scripts, full of their special cases.

Usage: python tests/python/make_text_scores.py
"""

import random
import string
import unicodedata
from collections.abc import Sequence
from itertools import groupby
from typing import Literal

import jiwer
from reference import FIXTURES, write_lines
from rouge_score.rouge_scorer import RougeScorer
from sacrebleu.metrics.bleu import BLEU

WORDS = ["the", "The", "cat", "sat", "on", "a", "mat", "it's", "3.5", "1,000", "20-25", "£", "né", "İs", "日本", "K"]
SIGNS = [*".,-'&<(/_`~\\", "...", "-\n", "\n", "\x1c", "\xa0", "&amp;", "&amp;lt;", "&quot;", "<skipped>", "7"]
FORMS: list[Literal["NFC", "NFD"]] = ["NFC", "NFD"]
# Words, and what stands between them.
SCRIPTS = {
    "accents": ("Été ete à côté Straße được người học".split(), [" ", " ", ", ", " « ", "… "]),
    "greek": ("Το λιμάνι είναι ΓΕΜΆΤΟ γεμάτο ΟΔΌΣ οδός".split(), [" ", " ", "\u037e ", "\u0387 "]),
    "cyrillic": ("Порт порт сегодня очень занят ещё мой".split(), [" ", " ", " — ", "» "]),
    "devanagari": ("आज बंदरगाह बहुत व्यस्त है कि की".split(), [" ", " ", "। ", "॥ "]),
    "arabic": ("الميناء مزدحم اليوم جِدًّا ٣".split(), [" ", " ", "، ", "؟ "]),
    "korean": ("오늘 항구가 매우 바쁘다".split(), [" ", ". "]),
    "chinese": ("今天 港口 很 忙 GPU 3.5 2026".split(), ["", "", "", "，", "。", "“", " ", "."]),
    "japanese": ("今日 は 港 が にぎやか コーヒー 人々".split(), ["", "", "、", "「"]),
    "thai": ("วันนี้ ท่าเรือ ยุ่ง มาก".split(), ["", "", " "]),
}


def is_unspaced(character: str) -> bool:
    return unicodedata.name(character, "").startswith(("CJK", "HIRAGANA", "KATAKANA", "IDEOGRAPHIC ITER", "THAI"))


def by_character(text: str) -> str:
    return "".join(f" {it} " if is_unspaced(it) else it for it in text)


class AnyScript:
    """rouge-score's own tokenizer drops all but a to z and digits."""

    def tokenize(self, text: str) -> list[str]:
        runs = groupby(by_character(text.lower()), lambda it: unicodedata.category(it)[0] in "LMN")
        return ["".join(run) for is_word, run in runs if is_word]


def spoken(text: str) -> str:
    def is_gap(it: str) -> bool:
        return it != "'" and (it in string.punctuation or unicodedata.category(it)[0] == "P")

    words = "".join(" " if is_gap(it) else it for it in by_character(text.lower())).replace("\x1c", "#").split()
    return " ".join(word.strip("'") for word in words if word.strip("'"))


def scores(answers: Sequence[str], references: Sequence[str], bleu: str | None = None) -> dict[str, float]:
    """`bleu` names sacrebleu's tokenizer."""
    answers, references = ([unicodedata.normalize("NFC", it) for it in texts] for texts in [answers, references])
    pairs = list(zip(answers, references, strict=True))
    scorer = RougeScorer(["rougeL"], tokenizer=None if "".join(answers + references).isascii() else AnyScript())

    def rouge(answer: str, reference: str) -> float:
        is_perfect = answer.strip() == reference.strip() and not answer.strip().isascii()
        return 1.0 if is_perfect else float(scorer.score(reference, answer)["rougeL"].fmeasure)

    tokenize = (bleu or "zh") if any(map(is_unspaced, "".join(references))) else "13a"
    is_short = tokenize != "13a" and all(len(BLEU(tokenize=tokenize).tokenizer(it).split()) < 4 for it in references)
    words = jiwer.process_words([spoken(it) for it in references], [spoken(it) for it in answers])
    return {
        "exact_match": sum(answer.strip() == reference.strip() for answer, reference in pairs) / len(pairs),
        "rouge_l": sum(rouge(*pair) for pair in pairs) / len(pairs),
        "bleu": BLEU(tokenize=tokenize, effective_order=is_short).corpus_score(answers, [references]).score,
        "wer": words.wer,
    }


def main() -> None:
    rng, cases = random.Random(0), []

    def add(words: list[str], gaps: list[str], bleu: str | None = None) -> None:
        def piece() -> str:
            return rng.choice(words) + rng.choice(gaps)

        texts = [[piece() for _ in range(rng.randrange(14))] for _ in range(rng.randrange(1, 4))]
        change, form = rng.choice([0, 0.1, 0.5]), rng.choice(FORMS)
        answers = ["".join(rng.choice(["", piece()]) if rng.random() < change else it for it in text) for text in texts]
        answers, references = [unicodedata.normalize(form, it) for it in answers], ["".join(text) for text in texts]
        cases.append({"answers": answers, "references": references, **scores(answers, references, bleu)})

    for index in range(120):
        add([it for it in WORDS + SIGNS if it.isascii() or index % 3 == 0], ["", " ", " "])
    for name, (words, gaps) in SCRIPTS.items():
        for _ in range(8):
            add(words, gaps, "char" if name in ["japanese", "thai"] else None)
    write_lines(FIXTURES / "data" / "text_scores.jsonl", cases)


if __name__ == "__main__":
    main()
